"""`python -m monarch_hpc` is the `monarch` command, whose name torchmonarch uses too."""

import os
import sys

# As under that command, the user's files in the working directory are not on the import path.
if sys.path[0] == os.getcwd():
    sys.path[0] = os.path.dirname(sys.executable)

from monarch_hpc.cli import main

sys.exit(main())
