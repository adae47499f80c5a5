"""`python -m monarch_hpc` is the `monarch` command, whose name torchmonarch uses too."""

import sys

from monarch_hpc.cli import main

sys.exit(main())
