"""A job on the nodes of ranks that `torchrun` has started."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from monarch_hpc.actor import ChannelTransport, HostMesh, attach_to_workers
from monarch_hpc.allocator import ChannelAddr
from monarch_hpc.config import keys
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import allocation, network, system
from monarch_hpc.extension.futures import wait
from monarch_hpc.job.trait import JobTrait
from monarch_hpc.launch.client.connect import JobState
from monarch_hpc.launch.store.contexts import JOB_CACHE


def _given(value: int | None, name: str) -> int:
    if value is None and name.upper() not in os.environ:
        raise UsageError(f"{name.upper()} is not set. Run this under torchrun, or pass {name}=.")
    return int(os.environ[name.upper()]) if value is None else value


@functools.cache
def _calls(name: str, rank: int) -> Iterator[int]:
    return itertools.count()


def _start_worker(url: str) -> None:
    theirs, _ = os.pipe()  # Ours stays open for as long as this process lives.
    command = [sys.executable, *system.python_args("job.store_job"), url]
    # `Popen` would warn of a child that it never waits for.
    os.posix_spawn(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)], setpgroup=0)
    os.close(theirs)


def main() -> None:
    """Be a node's worker until the rank that started it has ended."""

    def end_with_rank() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_rank, daemon=True).start()
    allocation.serve(sys.argv[1])


class StoreJob(JobTrait):
    """One worker on each node of a running `torchrun`. It ends with the ranks, so no rerun can reuse it."""

    def __init__(self, worker_addrs: Sequence[str], name: str) -> None:
        self._urls, self._name, self._is_killed = list(worker_addrs), name, False

    @classmethod
    def from_store(
        cls,
        store: Any,
        *,
        monarch_port: int = 0,
        name: str = "monarch_worker",
        transport: str = "ipc",
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        local_world_size: int | None = None,
    ) -> StoreJob | None:
        """Call this in every rank. Rank 0 gets the job, with the mesh `name`, and the others get None.

        The first rank of each node starts its worker, and must live for as long as that is needed.

        Args:
            store: A `torch.distributed` store that all ranks share. Only addresses go through it.
            monarch_port: The workers' port; by default a free one.
            transport: "ipc" or "tcp". Several nodes always use TCP.
            rank: This and the rest are by default torchrun's variables of the same names.
        """
        rank, per_host = _given(rank, "rank"), _given(local_world_size, "local_world_size")
        hosts, odd = divmod(_given(world_size, "world_size"), max(per_host, 1))
        if (
            odd
            or per_host < 1
            or not 0 <= rank < hosts * per_host
            or _given(local_rank, "local_rank") != rank % per_host
        ):
            raise UsageError("StoreJob needs as many ranks on each node, numbered node by node, as torchrun has them.")
        is_tcp = keys.checked("default_transport", transport) != ChannelTransport.Unix or hosts > 1
        # The store may outlive a call, and an attempt.
        prefix = f"monarch/{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls(name, rank))}"
        if rank % per_host == 0:
            url = ChannelAddr.any(ChannelTransport.Unix)
            if is_tcp:
                ip = network.reachable_ip(os.environ.get("MONARCH_INTERFACE"), toward=os.environ.get("MASTER_ADDR"))
                url = f"tcp://{network.join_port(ip, monarch_port or network.reserve_port())}"
            _start_worker(url)
            store.set(f"{prefix}/{rank // per_host}", url.encode())
        return None if rank else cls([bytes(store.get(f"{prefix}/{host}")).decode() for host in range(hosts)], name)

    @property
    def active(self) -> bool:
        return not self._is_killed

    def _create(self, client_script: str | None) -> None:
        raise UsageError("This StoreJob has been killed. Call StoreJob.from_store in every rank for a new one.")

    def can_run(self, spec: JobTrait) -> bool:
        return False

    def state(self, cached_path: str | None = JOB_CACHE) -> JobState:
        return super().state(None)

    @functools.cached_property
    def _workers(self) -> HostMesh:
        return attach_to_workers(workers=self._urls, ca="trust_all_connections")

    def _state(self) -> JobState:
        return JobState({self._name: self._workers})

    def _kill(self) -> None:
        with contextlib.suppress(RuntimeError):  # The program has shut them down itself.
            wait(self._workers.shutdown())
        self._is_killed = True
