"""`python -m monarch_hpc.launch` is what a server's script runs. See `node.py`."""

import os
import sys

# A user's `random.py` in the working directory must not shadow the standard library's.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from monarch_hpc.launch.node import main

sys.exit(main())
