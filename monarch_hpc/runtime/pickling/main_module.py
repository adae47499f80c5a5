"""The script as `__main__` in a process that has not run it, and the answers to those that lack a part of it."""

from __future__ import annotations

import functools
import io
import linecache
import os
import sys
import threading
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from monarch_hpc.runtime import snapshots
from monarch_hpc.runtime.pickling import namespaces, pickler, source
from monarch_hpc.runtime.pickling.namespaces import MAIN, Namespace, process
from monarch_hpc.runtime.protocol import wire

_LAST = (ModuleType, str, bytes, int, float)  # Finalizers may need such globals.
_asking = threading.local()


def describe() -> wire.Script:
    """Return what a new process needs to have this one's script."""
    script = process.script
    values = script.values if script else vars(sys.modules[MAIN])
    file = values.get("__file__") or ""
    return wire.Script(
        *(script.place if script else (process.id, process.address)),
        file=os.fsencode(file),
        source=os.fsencode("".join(linecache.getlines(file))),
        argv=[os.fsencode(str(word)) for word in sys.argv],
        module=getattr(values.get("__spec__"), "name", ""),
        doc=None if values.get("__doc__") is None else str(values["__doc__"]).encode(errors="replace").decode(),
        snapshot=os.fsencode(snapshots.active_archive),
    )


def install(script: wire.Script) -> None:
    namespace: Namespace
    module = namespaces.new_module(MAIN, lambda: namespace)
    values = vars(module)
    values["__doc__"] = script.doc
    if script.file:
        values["__file__"] = process.script_file = os.fsdecode(script.file)
        source.remember(process.script_file, os.fsdecode(script.source).splitlines(keepends=True))
    if script.module:  # It was run with `python -m`.
        values.update(__spec__=ModuleSpec(script.module, None), __package__=script.module.rpartition(".")[0])
    process.kept_for_exit.extend([sys.modules[MAIN], weakref.ref(module, functools.partial(_release, values))])
    sys.modules[MAIN] = sys.modules["__mp_main__"] = module
    sys.argv[:] = map(os.fsdecode, script.argv)
    process.script = namespace = Namespace(MAIN, values, script.home, script.address)


def _release(values: dict[str, Any], module: object) -> None:
    """Python drops the script's module early in its exit, while finalizers such as gzip's can still use theirs."""
    if sys.is_finalizing():
        data = [name for name in reversed(values) if not (callable(values[name]) or isinstance(values[name], _LAST))]
        for name in sorted(data, key=lambda name: isinstance(values[name], io.IOBase)):
            values[name] = None


def answer(module: str, name: str, dumps: Callable[[Any, pickler.Audience], Any]) -> Any:
    """Return the pickle of a global, or with no module, of the class whose id is `name`. Text tells of an error."""
    try:
        if not module:
            if name not in process.classes_by_id and process.script:
                process.fetch(process.script.place[1], module, name)
            return dumps([process.classes_by_id[name]], pickler.NEW)
        if not (namespace := namespaces.namespace_named(module)):
            return dumps(f"no module {module!r} travels by value", pickler.NEW)
        namespace.lookup(name)
        return dumps([pickler.Global(namespace, name)], pickler.NEW)
    except Exception as error:
        return dumps(str(error), pickler.NEW)


def fetching(ask: Callable[[str, str, str], Any]) -> Callable[[str, str, str], Any]:
    """Make `process.fetch` from a function that loads an `answer`."""

    @functools.wraps(ask)
    def fetch(address: str, module: str, name: str) -> Any:
        open_questions = vars(_asking).setdefault("open", set())
        if (module, name) in open_questions:
            raise LookupError(f"{module}.{name} is pickled by its name alone, so it cannot come to this process")
        open_questions.add((module, name))
        try:
            found = ask(address, module, name)
        finally:
            open_questions.remove((module, name))
        if isinstance(found, str):
            raise LookupError(found)
        return found[0]

    return fetch
