"""How the tasks of one `srun` learn their ranks and each other's addresses.

MPI can abort, hang, or tell every task that it is rank 0 of 1, and a process that has started it cannot safely
fork. So it runs in a short-lived child, this file, and its answer counts only if SLURM's variables agree.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from monarch_hpc.runtime.base import system


class MpiFailed(Exception):
    """MPI gave no usable answer. The text says why."""


def slurm_rank() -> tuple[int, int]:
    """Return this task's rank and the number of tasks, across all components of the job."""
    return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])


class MpiExchange:
    """One allgather. It starts at construction, so MPI loads while the caller finds its own address."""

    def __init__(self) -> None:
        self._child = None
        if "PMI_FD" in os.environ or "PMIX_RANK" in os.environ:
            self._child = subprocess.Popen(
                [sys.executable, *system.python_args("launch.node.discovery")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                env={**os.environ, "MPIR_CVAR_NOLOCAL": "1"},  # No other task will look for this one's shared memory.
                pass_fds=[int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [],
            )

    def gather(self, mine: Any, timeout: float) -> list[Any]:
        """Return every task's JSON value, in rank order."""
        if (child := self._child) is None:
            raise MpiFailed("srun ran with no MPI plugin")
        printed: list[str] = []
        reader = threading.Thread(
            target=lambda: printed.extend(child.communicate(json.dumps(mine))), name="monarch-mpi", daemon=True
        )
        reader.start()
        deadline = time.monotonic() + timeout
        while reader.is_alive() and time.monotonic() < deadline:
            system.unlink_shared_memory(child.pid, system.MPICH_MEMORY)  # MPI may abort while it waits for a host.
            reader.join(0.01)
        if not printed:
            if "PMIX_RANK" in os.environ:  # SLURM ends the whole step if it loses a client. So let this one linger.
                with contextlib.suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, child.pid, 19)
            else:
                self.close()
            raise MpiFailed(f"MPI gave no answer in {timeout:.0f} s")
        output, errors = printed
        try:
            rank, values = json.loads(output.splitlines()[-1])
        except (ValueError, IndexError, TypeError):
            last_words = errors.strip().splitlines() or [f"exit status {child.returncode}"]
            raise MpiFailed(f"MPI did not start: {last_words[-1]}") from None
        if (rank, len(values)) != slurm_rank():
            raise MpiFailed("MPI says rank {} of {}, but SLURM says {} of {}".format(rank, len(values), *slurm_rank()))
        return values

    def close(self) -> None:
        """End MPI if it is still running. SLURM would kill it once the task has ended, and its files would stay."""
        if self._child and self._child.poll() is None:
            self._child.send_signal(signal.SIGSTOP)  # So that it makes no more.
            system.unlink_shared_memory(self._child.pid, system.MPICH_MEMORY, "ucx_shm_posix_")
            self._child.kill()


def main() -> None:
    for signum in system.WARNINGS:
        signal.signal(signum, signal.SIG_IGN)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error).partition("\n")[0])

    # Plain bytes, because mpi4py's own allgather would unpickle what arrives over an open network.
    world, width = MPI.COMM_WORLD, 2048
    table = bytearray(width * world.size)
    world.Allgather(sys.stdin.buffer.read().ljust(width), table)
    values = [json.loads(table[start : start + width]) for start in range(0, len(table), width)]
    print("\n" + json.dumps([world.rank, values]), flush=True)
