"""Finding now what would otherwise fail only after the wait in the queue."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys

from monarch_hpc.components.jobspec import CWD_LAST, JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.runtime.base import system


def check(spec: JobSpec) -> None:
    if not 0 < len(spec.name.strip()) <= 200:
        raise UsageError("A server's name must have 1 to 200 characters.")
    if spec.flags.get("nodes") and len(spec.meshes) > 1:
        raise UsageError("With several meshes, their sizes give the number of nodes. Drop --sbatch=--nodes.")
    for name, value in (pair for env in spec.env.values() for pair in env.items()):
        if not isinstance(value, str) or "\0" in value or not re.fullmatch(r"[^=\0]+", str(name)):
            raise UsageError(f"{name!r} cannot be set to {value!r}. A variable's name and value are plain text.")
    if "log_dir" in spec.options:
        try:
            os.makedirs(spec.options["log_dir"], exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the log_dir {spec.options['log_dir']}: {error.strerror}.") from None
    if setup := spec.options.get("setup"):  # Those lines may well put the program on the path.
        if errors := subprocess.run(["bash", "-n"], input=setup, capture_output=True, text=True).stderr:
            raise UsageError(f"The setup lines are not valid shell: {errors.splitlines()[0]}")
    elif not shutil.which(program := spec.to_argv()[0]):
        key = "wrapper" if "wrapper" in spec.options else "python"
        raise UsageError(
            f"Cannot run the {key} {program!r}. Check its path. If only the nodes have it, add -cfg setup=true."
        )
    elif "wrapper" not in spec.options and program != sys.executable:
        _check_python(program, spec.leased)


def _check_python(python: str, runs_here_too: bool) -> None:
    probe = [python, "-c", f"{CWD_LAST}; from monarch_hpc.runtime.base.system import VERSIONS; print(VERSIONS)"]
    try:
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:  # It is built for the nodes' processors.
        return
    if done.returncode:
        cause = (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]
        raise UsageError(f"{python} cannot load monarch-hpc ({cause}). Install it there, or name another python.")
    if runs_here_too and system.VERSIONS not in done.stdout.splitlines():
        raise UsageError(
            f"The script would run here on {system.VERSIONS}, but {python} is {done.stdout.strip()}. "
            "Start `monarch` from that environment, or add --batch."
        )
