"""A rank's Python starts with this, because its agent has put this folder on PYTHONPATH. It may be any Python."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info >= (3, 10):  # noqa: UP036
    _before, _path = set(sys.modules), sys.path[:]
    # The user's files must not hide what we import, and this environment may lack monarch-hpc.
    _standard = os.path.dirname(os.__file__)
    sys.path[: _path.index(_standard) if _standard in _path else 0] = [_standard, _here.rsplit(os.sep, 4)[0]]
    try:
        from monarch_hpc.torchrun.worker import entry
    finally:
        sys.path[:] = _path
    entry.install(sys.modules.keys() - _before)

# Give way to the next one. If there is none, Python takes the ImportError as usual.
_self = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
