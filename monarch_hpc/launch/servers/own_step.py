"""Moving a call from a user's batch script into a job step on the same node.

SLURM sends its warnings to steps alone. Its last SIGTERM ends the batch shell, and then it kills all that the shell has
started at once. A step gets the warnings, and the whole wait between SIGTERM and SIGKILL.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable

from monarch_hpc.errors import UsageError
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch.slurm import sbatch
from monarch_hpc.launch.store import SERVER_VARIABLE
from monarch_hpc.runtime.base import system

_START_SECONDS = 60
_STREAMS = (0, 1, 2)


def _is_own_user(link: socket.socket) -> bool:
    _, uid, _ = struct.unpack("3I", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid == os.getuid()


def _file_system() -> str:
    """Tell a container's files from the node's. SLURM starts a step outside of any container."""
    return f"{(root := os.stat('/')).st_dev}:{root.st_ino}"


def _accept(listener: socket.socket, srun: subprocess.Popen[bytes]) -> socket.socket | None:
    links: list[socket.socket] = []

    def is_settled() -> bool:
        if select.select([listener], [], [], 0.1)[0]:
            links.extend(filter(_is_own_user, listener.accept()[:1]))
        return bool(links) or srun.poll() is not None

    processes.wait_for(is_settled, _START_SECONDS, 0)
    return links[0] if links else None


def call(work: Callable[[], int]) -> int:
    """Return the status that `work` returns. It has this process's streams, environment and signals.

    Outside a user's own batch script, and where no step can be had, it runs in this process.
    """
    if not slurm.is_in_batch_script() or SERVER_VARIABLE in os.environ or not shutil.which("srun"):
        return work()
    name = f"monarch-{os.urandom(16).hex()}"
    script = sbatch.render_here([sys.executable, *system.python_args("launch.servers.own_step"), name, _file_system()])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        srun = processes.detach(["bash", "-c", script], os.devnull)
        link = _accept(listener, srun)
    if not link:
        srun.terminate()
        return work()
    with link:
        socket.send_fds(link, [b"."], _STREAMS)
        link.sendall(pickle.dumps((dict(os.environ), os.getcwd(), os.sched_getaffinity(0), pickle.dumps(work))))
        outcome = _await_outcome(link)
        status = srun.wait()  # The task takes the end of the link for this process's death.
    if isinstance(outcome, Exception):
        raise outcome
    return (status or 1) if outcome is None else outcome


def _await_outcome(link: socket.socket) -> int | Exception | None:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            link.send(bytes([number]))

    for number in system.WARNINGS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    with contextlib.suppress(EOFError, ConnectionError), link.makefile("rb") as file:
        return pickle.load(file)
    return None


def main() -> None:
    """Be the step's task."""
    link = socket.socket(socket.AF_UNIX)
    if sys.argv[2] != _file_system() or link.connect_ex(f"\0{sys.argv[1]}") or not _is_own_user(link):
        return
    for stream, fd in zip(_STREAMS, socket.recv_fds(link, 1, len(_STREAMS))[1], strict=True):
        os.dup2(fd, stream)
        os.close(fd)
    file = link.makefile("rb")
    env, cwd, cores, work = pickle.load(file)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores)

    def follow_caller() -> None:
        with contextlib.suppress(OSError):
            while number := file.read(1):
                os.kill(os.getpid(), number[0])
        os.kill(os.getpid(), signal.SIGTERM)

    with processes.signals_held():  # The thread inherits this, which leaves signals to the main thread.
        threading.Thread(target=follow_caller, name="monarch-caller", daemon=True).start()
    outcome: int | Exception
    try:
        outcome = pickle.loads(work)()
    except (UsageError, OSError, RuntimeError) as error:  # The caller reports these.
        outcome = error
    with contextlib.suppress(OSError):
        link.sendall(pickle.dumps(outcome))
    sys.exit(outcome if isinstance(outcome, int) else 1)
