"""What a server's script runs, with `-m` or as `JobSpec.to_argv` says. See `node/verbs.py`."""

import os
import sys

# A user's `random.py` in the working directory must not shadow the standard library's.
if __name__ == "__main__" and sys.path[0] == os.getcwd():
    del sys.path[0]
sys.path[:] = filter(None, sys.path)

from monarch_hpc.launch.node.verbs import main  # noqa: E402

sys.exit(main())
