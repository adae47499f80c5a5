"""Show memory and descriptors of the controller and all its processes, over many calls and many spawns."""

from __future__ import annotations

import argparse
import gc
import time

import psutil

from monarch_hpc.actor import Actor, endpoint, this_host


class Worker(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        return value


def report(label: str) -> None:
    time.sleep(1.5)  # Stopped meshes are remembered for a second.
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    memory = sum(one.memory_full_info().uss for one in family) / (1 << 20)
    print(f"{label:>18}{memory:9.1f} MiB{sum(one.num_fds() for one in family):6} descriptors{len(family):4} processes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thousand-calls", type=int, default=1000)
    parser.add_argument("--cycles", type=int, default=200)
    args = parser.parse_args()
    worker = this_host().spawn_procs().spawn("worker", Worker)
    for thousand in range(1, args.thousand_calls + 1):
        assert [future.get() for future in [worker.echo.call_one(i) for i in range(1000)]] == list(range(1000))
        if thousand % max(args.thousand_calls // 5, 1) == 0:
            report(f"{thousand * 1000:,} calls")
    for cycle in range(1, args.cycles + 1):
        procs = this_host().spawn_procs({"procs": 2})
        assert procs.spawn("workers", Worker).echo.call(1).get().values() == [1, 1]
        procs.stop().get()
        if cycle % max(args.cycles // 5, 1) == 0:
            report(f"{cycle} spawns")


if __name__ == "__main__":
    main()
