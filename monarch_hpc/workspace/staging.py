"""A workspace for a server that has not started. With no link to carry it yet, it waits in the store."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from monarch_hpc.components.meshes import PATH_VARIABLE
from monarch_hpc.workspace.description import Workspace


class Staging:
    """Copies a workspace into `folder`, once a role needs that."""

    def __init__(self, workspace: Workspace, folder: Path) -> None:
        self._workspace, self._folder = workspace, folder

    def env_for(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return a role's variables. One that names its own `WORKSPACE_DIR` gets the files by its first sync."""
        folders = self._workspace.import_path()
        if not folders:
            return dict(env)
        if not (env.get("WORKSPACE_DIR") or self._folder.exists()):
            self._workspace.merge(self._folder, keep_ledger=True)
        root = env.get("WORKSPACE_DIR") or str(self._folder)
        paths = [os.path.join(root, folder).rstrip("/") for folder in folders]
        return {**env, "WORKSPACE_DIR": root, PATH_VARIABLE: json.dumps(paths)}
