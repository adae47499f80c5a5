"""A component by name, and its arguments from the command line."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import runpy
import sys
import typing
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from monarch_hpc import components
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import parse_meshes
from monarch_hpc.components.options import TRUTHS, parse_pairs
from monarch_hpc.errors import UsageError


def load_component(name: str) -> Callable[..., Any]:
    """Return the function that `host_mesh`, `FILE.py:FUNCTION` or `MODULE.FUNCTION` names."""
    place, _, function = name.rpartition(":" if ":" in name else ".")
    if place and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that the user's modules are found, but shadow none of ours.
    try:
        if place.endswith(".py"):
            return runpy.run_path(place)[function]
        return vars(importlib.import_module(place) if place else components)[function]
    except (OSError, ImportError, KeyError, SyntaxError) as error:
        cause = f"it has no function {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot load the component {name!r}: {cause}. Write FILE.py:FUNCTION.") from None


def _typed(text: str, kind: Any) -> Any:
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if type(None) in inner:
        return _typed(text, next(other for other in inner if other is not type(None)))
    if origin in (list, tuple):
        return [_typed(item.strip(), inner[0] if inner else str) for item in text.split(",") if item.strip()]
    if origin is dict:
        pairs = [re.split("[=:]", item.strip(), maxsplit=1) for item in re.split(r"[,;](?=\s*\w+[=:])", text) if item]
        return {key: _typed(value, inner[1] if inner else str) for key, value in pairs}
    if kind is bool:
        return TRUTHS[text.lower()]
    return kind(text) if kind in (int, float) else text


def parse_arguments(component: Callable[..., Any], texts: Iterable[str]) -> dict[str, Any]:
    """Read the values of `-arg`, each as the type that the component's signature gives it."""
    parameters = inspect.signature(component).parameters
    scope = {"AppDef": Any, **component.__globals__}
    kinds = typing.get_type_hints(component, scope)
    arguments: dict[str, Any] = {}
    for text in texts:
        for key, value in parse_pairs([text], parameters, parameters, "-arg key").items():
            try:
                typed = _typed(value, kinds.get(key, str))
            except (ValueError, KeyError):
                kind = getattr(kinds[key], "__name__", "")
                form = kind if kind in ("int", "float", "bool") else "list like A,B or a mapping like A=1,B=2"
                raise UsageError(f"-arg {key} takes a value of type {form}, not {value!r}.") from None
            if key in arguments and isinstance(typed, list | dict):  # A repeated key adds to the earlier ones.
                typed = arguments[key] + typed if isinstance(typed, list) else arguments[key] | typed
            arguments[key] = typed
    try:
        inspect.signature(component).bind(**arguments)
    except TypeError as error:
        raise UsageError(f"The component is {error}. Give it with -arg KEY=VALUE.") from None
    return arguments


def make_appdef(name: str, texts: Iterable[str], spec: JobSpec) -> Any:
    """Call a component with the values of `-arg`. `host_mesh` also gets the meshes and spares of `spec`."""
    component = load_component(name)
    arguments = parse_arguments(component, texts)
    if name == "host_mesh":
        more = parse_meshes(arguments["meshes"]) if "meshes" in arguments else []
        arguments["meshes"] = [str(mesh) for mesh in replace(spec, meshes=[*spec.meshes, *more]).laid_out().meshes]
    elif spec.meshes or spec.spares:
        raise UsageError("--mesh and --spares go with the component host_mesh. Give yours its arguments with -arg.")
    return component(**arguments)
