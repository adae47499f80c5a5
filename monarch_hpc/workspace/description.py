"""What a user asks to have mirrored."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monarch_hpc.errors import UsageError
from monarch_hpc.workspace import manifest
from monarch_hpc.workspace.mirror import Mirror

_ACTIVE: Any = object()


@dataclass(frozen=True)
class CondaEnvironment:
    """The environment at `conda_prefix`; by default, the one that is active when it is used."""

    conda_prefix: str | Path | None = None

    def prefix(self) -> str:
        if not (prefix := self.conda_prefix or os.environ.get("CONDA_PREFIX")):
            raise UsageError("No conda environment is active. Activate one, or give env=CondaEnvironment(PREFIX).")
        if not os.path.isdir(os.path.join(prefix, "conda-meta")):
            raise UsageError(f"{prefix} is no conda environment: it has no folder conda-meta. Check the path.")
        return os.path.abspath(prefix)


def _remote(path: str | Path) -> str:
    clean = posixpath.normpath(path)
    if clean != "." and not manifest.is_safe(clean):
        raise UsageError(f"{str(path)!r} must be a path inside $WORKSPACE_DIR, such as 'src', or '' for that itself.")
    return "" if clean == "." else clean


def remote_of(path: str, parts: list[manifest.Part]) -> str | None:
    """Return where a local folder lands under the target, if it does."""
    for part in sorted(parts, key=lambda part: -len(part.source)):
        local, source = Path(path).resolve(), Path(part.source).resolve()
        if local.is_relative_to(source):
            return "/".join(filter(None, [part.remote, *local.relative_to(source).parts]))
    return None


class Workspace:
    """Local folders, and a conda environment, that workers should have too.

    Args:
        dirs: A list, of which each goes to its base name; or a dict from folder to path under `$WORKSPACE_DIR`.
        env: What `sync_workspace(conda=True)` mirrors. By default, the active conda environment.
    """

    def __init__(
        self,
        dirs: Iterable[str | Path] | Mapping[Any, str] | None = None,
        env: CondaEnvironment | None = _ACTIVE,
    ) -> None:
        if isinstance(dirs, str | os.PathLike):
            raise TypeError(f"dirs is a list or dict of folders. For one, write Workspace(dirs=[{str(dirs)!r}]).")
        if not isinstance(dirs, Mapping):
            dirs = {folder: os.path.basename(os.path.abspath(os.path.expanduser(folder))) for folder in dirs or ()}
        self.dirs = {Path(folder): _remote(remote) for folder, remote in dirs.items()}
        self.env = CondaEnvironment() if env is _ACTIVE else env
        if not isinstance(self.env, CondaEnvironment | None):
            raise TypeError(f"env is a CondaEnvironment, as in CondaEnvironment('/opt/env'), or None; not {env!r}.")

    @staticmethod
    def null() -> Workspace:
        return Workspace(env=None)

    @staticmethod
    def of(given: Workspace | str | Path | None) -> Workspace:
        """Return what a `Config`'s workspace means. A path is one folder, which becomes the root."""
        return given if isinstance(given, Workspace) else Workspace({given: ""} if given else None, env=None)

    def parts(self) -> list[manifest.Part]:
        parts = [manifest.Part(os.path.abspath(folder.expanduser()), remote) for folder, remote in self.dirs.items()]
        if missing := [part.source for part in parts if not os.path.isdir(part.source)]:
            raise UsageError(f"The workspace's {missing[0]} is no folder. Check the path.")
        return parts

    def import_path(self) -> list[str]:
        """Return the folders under the target to import from: those of our own import path, and each part."""
        # An interpreter's own libraries may lie in a project, but are no code of it.
        ours = [entry for entry in sys.path if os.path.isdir(entry or ".") and "/lib/python" not in entry]
        parts = self.parts()
        folders = [remote_of(entry or ".", parts) for entry in ours]
        for part in parts:
            parent, name = os.path.split(part.source)
            is_package = os.path.exists(f"{part.source}/__init__.py")
            if is_package or (parent in sys.path and part.remote.rpartition("/")[2] == name):
                folders.append(part.remote.rpartition("/")[0])
            if not is_package:  # A package's own modules could hide the standard library's.
                folders.append(part.remote)
        return list(dict.fromkeys(folder for folder in folders if folder is not None))

    def merge(self, outdir: str | Path, *, keep_ledger: bool = False) -> None:
        """Copy all the folders into one tree.

        Args:
            keep_ledger: Leave the record of what was copied, so that a sync can go on from there.
        """
        target = os.path.realpath(outdir)
        parts = [
            part
            for part in self.parts()
            if os.path.realpath(part.source) != os.path.realpath(f"{target}/{part.remote}")
        ]
        with Mirror(target) as mirror:
            mirror.claim(os.urandom(8).hex())
            files = manifest.scan(parts)
            for batch in manifest.batches(files, mirror.plan(files.entries, [part.remote for part in parts])):
                mirror.write(batch)
        if not keep_ledger:
            mirror.remove_ledger()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workspace) and (self.dirs, self.env) == (other.dirs, other.env)

    def __repr__(self) -> str:
        return f"Workspace(dirs={ {str(folder): remote for folder, remote in self.dirs.items()} }, env={self.env})"
