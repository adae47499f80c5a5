"""One Python script drives a whole SLURM allocation. The actor API is in `monarch_hpc.actor`."""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# Monarch's other import paths are re-exports, kept out of the way in one folder.
__path__.append(os.path.join(os.path.dirname(__file__), "monarch_paths"))

# Name -> "module:attribute". Each loads on first use, so that an actor program never imports torch.
_LAZY = {
    "ActorFuture": "actor:Future",
    "Future": "actor:Future",
    "Extent": "shape:Extent",
    "NDSlice": "shape:Slice",
    "Shape": "shape:Shape",
    "clear_runtime_config": "config:clear_runtime_config",
    "configure": "config:configure",
    "configured": "config:configured",
    "get_global_config": "config:get_global_config",
    "get_runtime_config": "config:get_runtime_config",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _LAZY[name].split(":")
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return value
