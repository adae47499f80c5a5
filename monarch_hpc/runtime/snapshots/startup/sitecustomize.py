"""Python starts with this, where a batch job or a proc has put this folder on PYTHONPATH. It may be any Python."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info >= (3, 10):  # noqa: UP036
    sys.path.append(_here.rsplit(os.sep, 4)[0])  # For an environment that lacks monarch-hpc.
    try:
        from monarch_hpc.runtime.daemon import libraries
    finally:
        sys.path.pop()
    libraries.at_startup()
    if "MONARCH_SNAPSHOT" in os.environ:
        from monarch_hpc.runtime.snapshots import activation

        activation.at_startup()

# Give way to the installation's own. If there is none, Python takes the ImportError as usual.
_self = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
