"""Run many real daemons and procs on this machine, and compare the cost per proc with a mesh one tenth the size."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from monarch_hpc.actor import Actor, attach_to_workers, endpoint
from monarch_hpc.runtime.base.network import reserve_port


class Worker(Actor):
    @endpoint
    def ping(self) -> int:
        return 1


def measure(count: int, per_host: int) -> dict[str, float]:
    """Return figures per proc."""
    program = Path(sys.executable).with_name("process_allocator")
    urls = [f"tcp://127.0.0.1:{reserve_port()}" for _ in range(count)]
    began = time.perf_counter()
    # Linux shares the CPU by session. In one session, all the daemons together would get as much as a single proc.
    daemons = [subprocess.Popen([program, f"--addr={url}"], start_new_session=True) for url in urls]
    try:
        hosts = attach_to_workers(workers=urls, ca="trust_all_connections").get()
        workers = hosts.spawn_procs({"procs": per_host}).spawn("workers", Worker)
        assert sum(workers.ping.call().get().values()) == count * per_host
        start, calls = time.perf_counter() - began, []
        for _ in range(30):
            began = time.perf_counter()
            workers.ping.call().get()
            calls.append(time.perf_counter() - began)
        roots = [psutil.Process(daemon.pid) for daemon in daemons]
        memory = sum(one.memory_full_info().pss for root in roots for one in (root, *root.children(recursive=True)))
        began = time.perf_counter()
        hosts.stop().get()
        stop = time.perf_counter() - began
    finally:
        for daemon in daemons:
            daemon.terminate()
        for daemon in daemons:
            daemon.wait()
    totals = {"start, ms": start * 1e3, "call, us": statistics.median(calls) * 1e6, "stop, ms": stop * 1e3}
    return {name: total / len(workers) for name, total in {**totals, "memory, MiB": memory / (1 << 20)}.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=128)
    parser.add_argument("--per-host", type=int, default=4)
    args = parser.parse_args()
    tenth = -(-args.hosts // 10)
    small, large = measure(tenth, args.per_host), measure(args.hosts, args.per_host)
    print(f"{'per proc':14}{f'{tenth} hosts':>11}{f'{args.hosts} hosts':>11}{'growth':>8}")
    for name in small:
        print(f"{name:14}{small[name]:11.1f}{large[name]:11.1f}{large[name] / small[name]:7.2f}x")


if __name__ == "__main__":
    main()
