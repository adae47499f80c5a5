"""From a Python's start to its script."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

from monarch_hpc.torchrun.worker.link import RankLink
from monarch_hpc.torchrun.worker.preloader import Preloader
from monarch_hpc.torchrun.worker.probe import RankProbe

Handlers = dict[str, Callable[..., object]]  # By audit event.
_BEGINNINGS = ("cpython.run_file", "cpython.run_module", "cpython.run_command")


def install(imported: set[str]) -> None:
    """Wait for the moment at which Python has started, and is about to read the script.

    Args:
        imported: The modules that are loaded only because this one is.
    """
    if not (link := RankLink.inherited()) or not (order := link.receive()):
        return
    if order["pythonpath"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = order["pythonpath"]
    faulthandler.enable(2, all_threads=False)  # A crash shows its line. A library's own handler comes after this.
    _give_way(imported)
    handlers: Handlers = {}
    preloader = Preloader(link, order, handlers) if order["steps"] else None

    def begin(program: object) -> None:
        for event in _BEGINNINGS:
            del handlers[event]
        _give_way(imported)  # Only now is the script's folder on the path.
        own_link, request = preloader.run(str(program)) if preloader else (link, order)
        RankProbe(own_link, request["port"], handlers).start()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*args)

    handlers.update(dict.fromkeys(_BEGINNINGS, begin))
    sys.addaudithook(audit)
    if preloader:
        preloader.watch_start()


def _give_way(imported: set[str]) -> None:
    """Let a `random.py` of the user's hide the standard one, as it would if we had not imported that."""
    standard = os.path.dirname(os.__file__)
    ahead = sys.path[: sys.path.index(standard)] if standard in sys.path else []
    names = {name.partition(".")[0] for name in imported} & sys.stdlib_module_names - {*sys.builtin_module_names}
    hidden = {name for name in names if (spec := PathFinder.find_spec(name, ahead)) and spec.origin}
    for name in [name for name in imported if name.partition(".")[0] in hidden]:
        if getattr(sys.modules[name].__spec__, "origin", None) != "frozen":
            del sys.modules[name]
            imported.remove(name)
