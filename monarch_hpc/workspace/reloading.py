"""What live procs do after a sync: import from the copies, and reload the modules that have changed."""

from __future__ import annotations

import importlib
import os
import sys
import tokenize
from dataclasses import dataclass
from types import CodeType, ModuleType

from monarch_hpc.actor.procs.proc_mesh import mesh_of, run_on
from monarch_hpc.errors import SupervisionError
from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.calls import supervision
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.transport import socket_files
from monarch_hpc.shape import Shape, Slice
from monarch_hpc.workspace import patching
from monarch_hpc.workspace.receiver import WORKSPACE, target


@dataclass
class News:
    hosts: set[str]
    changed: dict[str, set[str]]  # By the variable that names their target.
    sources: list[str]
    import_path: list[str]
    auto_reload: bool


_stale: set[str] = set()  # Modules whose file a sync has changed since they were loaded.
_checked: dict[str, float] = {}  # The time of each reloaded module's file.


def refresh_owned(news: News) -> None:
    """Pass the news to this process's live procs on those hosts, and they to theirs."""
    errands = []
    for procs in list(supervision.owned_procs.values()):
        group, membership = procs.spawn.group, procs.membership
        if membership.stopping or procs.over.done():
            continue
        ranks = [
            rank for rank in procs.shape.ndslice if rank not in membership.ended and group.address(rank) != NODE.address
        ]
        whole = len(ranks) == len(procs.shape)
        alone = (Shape([], Slice(offset=rank, sizes=[], strides=[])) for rank in ranks)
        errands += [run_on(mesh_of(group, shape), _refresh, news) for shape in ([procs.shape] if whole else alone)]
    for error in [errand.exception() for errand in errands]:
        # A proc's death is for its owner to hear of.
        if error and not isinstance(error, SupervisionError):
            raise error


def _refresh(news: News) -> None:
    try:
        if NODE.host in news.hosts and NODE.name != wire.CONTROLLER:
            folders = [os.path.join(target(WORKSPACE), folder).rstrip("/") for folder in news.import_path]
            sys.path[:] = dict.fromkeys([*folders, *sys.path])
            importlib.invalidate_caches()
            modules = _note_stale(news)
            _reload(modules if news.auto_reload else {})
    finally:  # The news comes only once.
        refresh_owned(news)


def _reload(modules: dict[str, ModuleType]) -> None:
    times = {name: os.stat(str(module.__file__)).st_ctime for name, module in modules.items()}
    # A syntax error in any file leaves all modules as they were.
    for name, code in [(name, _compiled(module)) for name, module in modules.items()]:
        patching.run_again(modules[name], code)
        _stale.discard(name)
        _checked[name] = times[name]


def _note_stale(news: News) -> dict[str, ModuleType]:
    """Return the stale modules, each after those that it imported.

    One that comes straight from a source folder is stale if it was edited after this proc's socket was made.
    """
    changed = {os.path.join(target(variable), path) for variable, paths in news.changed.items() for path in paths}
    sources, began = (
        tuple(f"{source}/" for source in news.sources),
        os.stat(socket_files(NODE._folder, NODE.name)[0]).st_ctime,
    )
    stale = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(f"{system.PACKAGE}/"):
            continue
        if (file in changed or name in _stale or file.startswith(sources)) and os.path.exists(file):
            is_edited = file.startswith(sources) and os.stat(file).st_ctime > _checked.get(name, began)
            if module.__name__ == name != "__main__" and (file in changed or name in _stale or is_edited):
                stale[name] = module
    _stale.update(stale)
    return stale


def _compiled(module: ModuleType) -> CodeType:
    """Cached bytecode could be out of date."""
    with tokenize.open(path := str(module.__file__)) as file:
        return compile(file.read(), path, "exec", dont_inherit=True)
