"""A server to start, under any scheduler."""

from __future__ import annotations

import getpass
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from monarch_hpc.components.flags import Flags, parse_flags
from monarch_hpc.components.meshes import CWD_LAST, WORKER, MeshRequest, format_meshes
from monarch_hpc.components.options import Options, parse_time
from monarch_hpc.errors import UsageError
from monarch_hpc.launch.store import ServerRecord
from monarch_hpc.runtime.base import system

ENV_VARIABLE = "MONARCH_MESH_ENV"
Variables = Mapping[str, Mapping[str, str]]  # By mesh.


def default_name() -> str:
    return f"monarch-{getpass.getuser()}"


@dataclass
class Plan:
    name: str
    meshes: list[MeshRequest]
    python: str
    options: Options = field(default_factory=dict)
    port: int = 0
    image: str = ""
    env: Variables = field(default_factory=dict)
    script: Sequence[str] = ()  # A controller that runs inside the job, and its arguments.
    snapshot: str = ""  # The archive of its project.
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
        for name, value in (pair for env in self.env.values() for pair in env.items()):
            if not isinstance(value, str) or "\0" in value or not re.fullmatch(r"[^=\0]+", str(name)):
                raise UsageError(f"{name!r} cannot be set to {value!r}. A variable's name and value are plain text.")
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
        elif "wrapper" not in self.options and program != sys.executable:
            self._check_python(program)

    def _check_python(self, python: str) -> None:
        probe = [python, "-c", f"{CWD_LAST}; from monarch_hpc.runtime.base.system import VERSIONS; print(VERSIONS)"]
        try:
            done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError:  # It is built for the nodes' processors.
            return
        if done.returncode:
            cause = (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]
            raise UsageError(f"{python} cannot load monarch-hpc ({cause}). Install it there, or name another python.")
        if self.leased and system.VERSIONS not in done.stdout.splitlines():
            raise UsageError(
                f"The script would run here on {system.VERSIONS}, but {python} is {done.stdout.strip()}. "
                "Start `monarch` from that environment, or add --batch."
            )

    def record(self, log: str) -> ServerRecord:
        notice = parse_time(self.options["notice"]) if "notice" in self.options else None
        return ServerRecord(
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

    def variables(self) -> dict[str, str]:
        """Return what `node/verbs.py` gets in its environment, since other users can read its command line."""
        return {ENV_VARIABLE: json.dumps(self.env)} if any(self.env.values()) else {}

    def controller(self) -> list[str]:
        """Return the verb and arguments with which `node/verbs.py` runs the script."""
        return ["script", f"--snapshot={self.snapshot}", "--", *self.script]

    def command(self) -> list[str]:
        """Return the command of `node/verbs.py`, up to its verb."""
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
        ]
