"""How the task pool's cost for each task grows with the tasks that wait, and with its hosts.

The hosts are real daemons on this machine, each with an agent and one worker.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, wait
from pathlib import Path

from monarch_hpc.pool import Pool


def empty(number: int) -> int:
    return number


def hold(gate: Path) -> None:
    while not gate.exists():
        time.sleep(0.01)


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def streamed(pool: Pool, count: int) -> str:
    began = time.perf_counter()
    assert sum(pool.map(empty, (number for number in range(count)))) == count * (count - 1) // 2
    seconds = time.perf_counter() - began
    return f"{seconds:.1f} s, {seconds / count * 1e6:.1f} us each, at most {peak_megabytes()} MiB"


def pending(pool: Pool, count: int) -> str:
    """No task can begin until all have been submitted."""
    with tempfile.TemporaryDirectory() as folder:
        holders = [pool.submit(hold, Path(folder, "gate")) for _ in range(pool.width())]
        began = time.perf_counter()
        futures: list[Future[int]] = [pool.submit(empty, number) for number in range(count)]
        Path(folder, "gate").touch()
        assert [future.result() for future in futures] == list(range(count))
        seconds = time.perf_counter() - began
        wait(holders)
    return f"{seconds / count * 1e6:.1f} us each, at most {peak_megabytes()} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--hosts", type=int, nargs="*", default=[4, 128])
    parser.add_argument("--on-server", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    with Pool() as pool:
        list(pool.map(time.sleep, [1] * 2 * pool.width()))
        if args.on_server:
            return print(f"map on {pool.status().hosts} hosts: {streamed(pool, args.tasks)}")
        for count in (args.tasks // 10, args.tasks):
            print(f"map of {count:,}: {streamed(pool, count)}")
        for count in (args.tasks // 100, args.tasks):
            print(f"{count:,} waiting: {pending(pool, count)}", flush=True)
    for hosts in args.hosts:
        script = [__file__, "--on-server", f"--tasks={args.tasks}"]
        subprocess.run([sys.executable, "-m", "monarch_hpc", "run", f"--mesh=hosts:{hosts}", *script], check=True)


if __name__ == "__main__":
    main()
