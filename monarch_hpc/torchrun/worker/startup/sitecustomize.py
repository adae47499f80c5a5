"""A rank's Python starts with this, because its agent has put this folder on PYTHONPATH. It may be any Python."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info >= (3, 10):  # noqa: UP036
    _before = set(sys.modules)
    sys.path.append(_here.rsplit(os.sep, 4)[0])  # For an environment that lacks monarch-hpc.
    try:
        from monarch_hpc.torchrun.worker import entry
    finally:
        sys.path.pop()
    entry.install(sys.modules.keys() - _before)

# Give way to the next one. If there is none, Python takes the ImportError as usual.
_self = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
