"""What `monarch exec` does: choose hosts of a job, and run a command on them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from monarch_hpc.actor import HostMesh
from monarch_hpc.errors import UsageError
from monarch_hpc.extension.futures import wait
from monarch_hpc.job.current import load_current_job
from monarch_hpc.launch.client import remote_exec
from monarch_hpc.launch.client.connect import JobState
from monarch_hpc.launch.client.remote_exec import ExecOrder


def parse_dimensions(option: str, texts: Iterable[str]) -> dict[str, int]:
    """Read `hosts=1,gpus=2`."""
    text = ",".join(texts)
    if not re.fullmatch(r"([\s,;]*\w+\s*[=:]\s*[0-9]{1,9}\b)*[\s,;]*", text):
        raise UsageError(f"{option} takes dimensions and numbers, as in hosts=1 or gpus=2, not {text!r}.")
    return {name: int(number) for name, number in re.findall(r"(\w+)\s*[=:]\s*([0-9]+)", text)}


def order_for(cmd: Sequence[str], env: Sequence[str] | None, workdir: str | None, script: str | None) -> ExecOrder:
    """Check what the user typed. A command that begins with `-m` or a Python file is for the workers' Python."""
    if not cmd and not script:
        raise UsageError("Give the command, as in `monarch exec hostname` or `monarch exec HANDLE -- hostname`.")
    if wrong := [text for text in env or () if text.find("=") < 1]:
        raise UsageError(f"-e takes NAME=VALUE, not {wrong[0]!r}.")
    try:
        text = script and (sys.stdin.buffer.read() if script == "-" else Path(script).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the script {script}: {error.strerror}.") from None
    return ExecOrder(
        cmd,
        dict(pair.split("=", 1) for pair in env or ()),
        workdir,
        stdin=0 if sys.stdin and script != "-" else None,
        script=text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") if isinstance(text, bytes) else None,
    )


def targets(state: JobState, run_all: bool, mesh_name: str | None, point: Mapping[str, int]) -> dict[str, HostMesh]:
    """Return all meshes, or the named one; or hosts of the first: those at `point`, by default its rank 0."""
    names = list(state) if run_all and not mesh_name else [mesh_name or next(iter(state))]
    try:
        meshes = {name: state[name] for name in names}
    except KeyError as error:
        raise UsageError(*error.args) from None
    try:
        return {
            name: hosts.slice(**point or ({} if run_all or mesh_name else dict.fromkeys(hosts.extent, 0)))
            for name, hosts in meshes.items()
        }
    except (TypeError, IndexError) as error:
        raise UsageError(f"--point is outside the mesh. {error}") from None


def exec_on_job(
    cmd: Sequence[str],
    run_all: bool = False,
    mesh_name: str | None = None,
    point_str: str | None = None,
    env: Sequence[str] | None = None,
    workdir: str | None = None,
    kill: bool = False,
    script: str | None = None,
    per_host: Mapping[str, int] | None = None,
) -> int:
    """Run a command on the current job, pass its output on as it comes, and return the highest exit status."""
    order, point = order_for(cmd, env, workdir, script), parse_dimensions("--point", [point_str or ""])
    job = load_current_job()
    try:
        meshes = targets(job.state(), run_all, mesh_name, point)
        return max(result.status for result in wait(remote_exec.run_on(meshes, order, per_host, streams=True)))
    finally:
        if kill:
            job.kill()
