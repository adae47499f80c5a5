"""Times `monarch stacks`, a sync with nothing to do, and calls during a flood of output.

monarch run --mesh m:2 scripts/benchmarks/bench_observe.py > /dev/null
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from monarch_hpc import job
from monarch_hpc.actor import Actor, HostMesh, current_rank, endpoint
from monarch_hpc.launch.store import SERVER_VARIABLE
from monarch_hpc.spmd import setup_torch_elastic_env
from monarch_hpc.workspace import Workspace

FILES, RANKS, FLOOD_BYTES = 10_000, 32, 100_000_000


class Worker(Actor):
    @endpoint
    def ping(self) -> None:
        pass

    @endpoint
    def flood(self) -> None:
        rank = current_rank().rank
        for number in range(FLOOD_BYTES // RANKS // 100):
            print(f"{rank:20} {number:78}")

    @endpoint
    def join(self) -> None:
        import torch.distributed

        torch.distributed.init_process_group("gloo")

    @endpoint
    def hang(self) -> None:
        import torch

        if current_rank().rank == 5:
            time.sleep(600)
        torch.distributed.all_reduce(torch.ones(1))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def report(what: str, times: list[float]) -> None:
    middle, worst = statistics.median(times) * 1000, max(times) * 1000
    print(f"{what}: median {middle:,.1f} ms, worst {worst:,.1f} ms, of {len(times)}", file=sys.stderr)


def sync(hosts: HostMesh) -> None:
    with tempfile.TemporaryDirectory() as source:
        for number in range(FILES):
            path = Path(source, str(number % 100), f"{number}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"# {number}\n" * 300)
        times = [seconds(lambda: hosts.sync_workspace(Workspace([source])).get()) for _ in range(6)]
    report(f"first sync of {FILES:,} files", times[:1])
    report("sync with no change", times[1:])


def flood(hosts: HostMesh) -> None:
    loud, quiet = hosts.spawn_procs({"gpus": RANKS // len(hosts)}).get(), hosts.slice(hosts=0).spawn_procs().get()
    ping, times = quiet.spawn("quiet", Worker).ping, []
    began, flooding = time.perf_counter(), loud.spawn("loud", Worker).flood.call()
    while not flooding.done():
        times.append(seconds(lambda: ping.call_one().get()))
        time.sleep(0.01)
    loud.stop().get()
    report(f"{FLOOD_BYTES // 10**6} MB from {RANKS} ranks", [time.perf_counter() - began])
    report("a call meanwhile", times)
    quiet.stop().get()


def stacks(hosts: HostMesh) -> None:
    import torch  # noqa: F401  (so that each host imports it once)

    procs = hosts.spawn_procs({"gpus": 8 // len(hosts)})
    setup_torch_elastic_env(procs)
    workers = procs.spawn("worker", Worker)
    workers.join.call().get()
    workers.hang.broadcast()
    command = [sys.executable, "-m", "monarch_hpc", "stacks", os.environ[SERVER_VARIABLE]]
    report("monarch stacks", [seconds(lambda: subprocess.run(command, check=True)) for _ in range(5)])


if __name__ == "__main__":
    for benchmark in (sync, flood, stacks):
        benchmark(job.connect().m)
