"""What live procs do after a sync: import from the copies, and reload the modules that have changed."""

from __future__ import annotations

import importlib
import os
import sys
import tokenize
from dataclasses import dataclass
from types import CodeType, ModuleType

from monarch_hpc.errors import SupervisionError
from monarch_hpc.extension import meshes, process
from monarch_hpc.extension.system import frames
from monarch_hpc.workspace import patching
from monarch_hpc.workspace.receiver import WORKSPACE, target


@dataclass
class SyncReport:
    """What a sync has done, for the procs on its hosts."""

    hosts: set[str]
    changed: dict[str, set[str]]  # By the variable that names their target.
    sources: list[str]
    import_path: list[str]
    auto_reload: bool


def refresh_owned(report: SyncReport) -> None:
    """Pass the report to this process's live procs on those hosts, and they to theirs."""
    answers = [meshes.run_on(procs, _refresh, report) for procs in meshes.owned_procs()]
    for error in [answer.exception() for answer in answers]:
        # A proc's death is for its owner to hear of.
        if error and not isinstance(error, SupervisionError):
            raise error


def _refresh(report: SyncReport) -> None:
    try:
        if process.host() in report.hosts and not process.is_controller():
            folders = [os.path.join(target(WORKSPACE), folder).rstrip("/") for folder in report.import_path]
            sys.path[:] = dict.fromkeys([*folders, *sys.path])
            importlib.invalidate_caches()
            modules = _reloader.note_stale(report)
            _reloader.reload(modules if report.auto_reload else {})
    finally:  # The report comes only once.
        refresh_owned(report)


class _Reloader:
    """What one proc knows of its modules from one sync to the next."""

    def __init__(self) -> None:
        self._stale: set[str] = set()  # Modules whose file a sync has changed since they were loaded.
        self._checked: dict[str, float] = {}  # The time of each reloaded module's file.

    def note_stale(self, report: SyncReport) -> dict[str, ModuleType]:
        """Return the stale modules, each after those that it imported.

        One that comes straight from a source folder is stale if it was edited after this proc started.
        """
        changed = {os.path.join(target(variable), path) for variable, paths in report.changed.items() for path in paths}
        sources, began = tuple(f"{source}/" for source in report.sources), process.started_at()
        stale = {}
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if not isinstance(file, str) or not file.endswith(".py") or frames.is_ours(file):
                continue
            if (file in changed or name in self._stale or file.startswith(sources)) and os.path.exists(file):
                is_edited = file.startswith(sources) and os.stat(file).st_ctime > self._checked.get(name, began)
                if module.__name__ == name != "__main__" and (file in changed or name in self._stale or is_edited):
                    stale[name] = module
        self._stale.update(stale)
        return stale

    def reload(self, modules: dict[str, ModuleType]) -> None:
        times = {name: os.stat(str(module.__file__)).st_ctime for name, module in modules.items()}
        # A syntax error in any file leaves all modules as they were.
        for name, code in [(name, _compiled(module)) for name, module in modules.items()]:
            patching.run_again(modules[name], code)
            self._stale.discard(name)
            self._checked[name] = times[name]


_reloader = _Reloader()


def _compiled(module: ModuleType) -> CodeType:
    """Cached bytecode could be out of date."""
    with tokenize.open(path := str(module.__file__)) as file:
        return compile(file.read(), path, "exec", dont_inherit=True)
