"""A server to start, under any scheduler."""

from __future__ import annotations

import getpass
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from monarch_hpc.components.meshes import WORKER, Mesh, format_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch.options import Flags, Options, parse_flags, parse_time
from monarch_hpc.launch.store import Record


def default_name() -> str:
    return f"monarch-{getpass.getuser()}"


@dataclass
class Plan:
    name: str
    meshes: list[Mesh]
    python: str
    options: Options = field(default_factory=dict)
    port: int = 0
    image: str = ""
    env: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # By mesh.
    script: Sequence[str] = ()  # A controller that runs inside the job, and its arguments.
    script_path: Sequence[str] = ()  # Folders to put first on its import path.
    leased: bool = False
    handle: str = ""  # Known beforehand, unless sbatch gives the id.

    @property
    def flags(self) -> Flags:
        """The sbatch flags that the user adds, replaces or removes."""
        return parse_flags(self.options.get("sbatch", ""))

    def check(self) -> None:
        """Find now what would otherwise fail only after the wait in the queue."""
        if not 0 < len(self.name.strip()) <= 200:
            raise UsageError("A server's name must have 1 to 200 characters.")
        if self.flags.get("nodes") and len(self.meshes) > 1:
            raise UsageError("With several meshes, their sizes give the number of nodes. Drop --sbatch=--nodes.")
        if "log_dir" in self.options:
            try:
                os.makedirs(self.options["log_dir"], exist_ok=True)
            except OSError as error:
                raise UsageError(f"Cannot make the log_dir {self.options['log_dir']}: {error.strerror}.") from None
        if setup := self.options.get("setup"):  # Those lines may well put the program on the path.
            if errors := subprocess.run(["bash", "-n"], input=setup, capture_output=True, text=True).stderr:
                raise UsageError(f"The setup lines are not valid shell: {errors.splitlines()[0]}")
        elif not shutil.which(program := self.command()[0]):
            key = "wrapper" if "wrapper" in self.options else "python"
            raise UsageError(
                f"Cannot run the {key} {program!r}. Check its path. If only the nodes have it, add -cfg setup=true."
            )

    def record(self, log: str) -> Record:
        notice = parse_time(self.options["notice"]) if "notice" in self.options else None
        return Record(
            name=self.name,
            meshes=format_meshes(self.meshes),
            port=self.port,
            image=self.image,
            log=log,
            log_dir=self.options.get("log_dir", ""),
            batch=bool(self.script),
            leased=self.leased or bool(self.script),
            notice=notice,
        )

    def controller(self) -> list[str]:
        """Return the verb and arguments with which `node.py` runs the script."""
        return ["script", *(f"--path={folder}" for folder in self.script_path), "--", *self.script]

    def command(self) -> list[str]:
        """Return the command of `node.py`, up to its verb."""
        settings = {
            "server": self.handle,
            "name": self.name,
            "meshes": format_meshes(self.meshes),
            "port": self.port,
            "image": self.image,
            **{key.replace("_", "-"): self.options.get(key) for key in ("interface", "ports", "notice", "log_dir")},
        }
        switches = {"batch": self.script, "leased": self.leased, "rerun": "requeue" in self.flags}
        return [
            *shlex.split(self.options.get("wrapper", "")),
            self.options.get("python", self.python),
            *WORKER,
            *(f"--{key}={value}" for key, value in settings.items() if value),
            *(f"--{key}" for key, on in switches.items() if on),
            *(f"--env={mesh}:{key}={value}" for mesh, env in self.env.items() for key, value in env.items()),
        ]
