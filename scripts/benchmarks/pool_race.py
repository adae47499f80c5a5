"""Race the task pool against its peers, each with 2 workers on this machine. Lower figures are better.

The peer's Python needs distributed, parsl, executorlib, loky and hyperqueue. Run this with no route off the machine, as
under `unshare --net` with loopback up. With --bars, the status is 1 if ours is not ahead of the best peer that can span
hosts by the factor in BARS.
"""

from __future__ import annotations

import argparse
import compileall
import concurrent.futures
import contextlib
import dataclasses
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

WORKERS, COMMANDS = 2, 2000
SPANNING, ONE_HOST_ONLY = ("dask", "parsl", "executorlib", "hyperqueue"), ("stdlib", "loky", "xargs")
BARS = {
    "first result, s": 1,
    "the same with its import, s": 0,
    "empty task, us": 5,
    "task of objects, us": 0,
    "one task alone, us": 10,
    "uneven tasks, % over ideal": 2,
    "8 MiB shared argument, us": 5,
    "1 MiB each way, us": 0,
    "command, us": 2,
}
BEGAN = time.perf_counter()
Figures = dict[str, float]


@dataclasses.dataclass
class Trial:
    name: str
    settings: dict[str, Any]


def echo(value: Any) -> Any:
    return value


def nap(seconds: float) -> None:
    time.sleep(seconds)


def pick(table: bytes, index: int) -> int:
    return table[index]


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def functions(open_pool: Callable[[], Any], tasks: int) -> Figures:
    """Time a pool through `submit` alone, the call that all of them have."""
    began, dice = time.perf_counter(), random.Random(0)
    with open_pool() as pool:
        assert pool.submit(echo, 1).result() == 1
        now = time.perf_counter()
        figures = {"first result, s": now - began, "the same with its import, s": now - BEGAN}

        def run(function: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> list[Any]:
            return [future.result() for future in [pool.submit(function, *row) for row in rows]]

        def echoing(values: list[Any]) -> float:
            began, results = time.perf_counter(), run(echo, zip(values))
            seconds = time.perf_counter() - began
            assert results == values
            return seconds / len(values) * 1e6

        run(nap, [(0.2,)] * 2 * WORKERS)
        figures["empty task, us"] = echoing(list(range(tasks)))
        figures["one task alone, us"] = statistics.median(echoing([-number]) for number in range(100))
        naps = [0.3 if number % 100 == 50 else dice.uniform(0.002, 0.01) for number in range(500)]
        slept = seconds_of(lambda: list(map(nap, naps))) / WORKERS
        figures["uneven tasks, % over ideal"] = (seconds_of(lambda: run(nap, zip(naps))) / slept - 1) * 100
        table = dice.randbytes(8 << 20)
        picking = seconds_of(lambda: run(pick, [(table, index) for index in range(60)]))
        figures["8 MiB shared argument, us"] = picking / 60 * 1e6
        trials = [Trial(f"t{n}", {"rate": dice.random(), "layers": list(range(n % 20))}) for n in range(tasks)]
        figures["task of objects, us"] = echoing(trials)
        figures["1 MiB each way, us"] = echoing([dice.randbytes(dice.randrange(1 << 19, 3 << 19)) for _ in range(100)])
        return figures


def command(*words: str, text: str | None = None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        seconds = seconds_of(lambda: subprocess.run(words, input=text, text=True, cwd=folder, check=True))
    return {"command, us": seconds / COMMANDS * 1e6}


def ours() -> Figures:
    from monarch_hpc.pool import Pool

    each = ("map", "--jobs", str(WORKERS), "--range", f"1-{COMMANDS}", "--", "true", "{}")
    return functions(lambda: Pool(WORKERS), 5000) | command(sys.executable, "-m", "monarch_hpc", *each)


def stdlib() -> Figures:
    return functions(lambda: concurrent.futures.ProcessPoolExecutor(WORKERS), 5000)


def loky() -> Figures:
    import loky

    return functions(lambda: loky.ProcessPoolExecutor(WORKERS), 5000)


def dask() -> Figures:
    import distributed

    @contextlib.contextmanager
    def open_pool() -> Iterator[Any]:
        local = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with distributed.Client(n_workers=WORKERS, **local) as client:
            yield client.get_executor(pure=False)

    return functions(open_pool, 2000)


def executorlib() -> Figures:
    from executorlib import SingleNodeExecutor

    return functions(lambda: SingleNodeExecutor(WORKERS, block_allocation=True, hostname_localhost=True), 2000)


def parsl() -> Figures:
    import parsl
    from parsl.executors import HighThroughputExecutor

    @contextlib.contextmanager
    def open_pool() -> Iterator[Any]:
        executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=WORKERS)
        with parsl.load(parsl.Config([executor], initialize_logging=False, usage_tracking=0)):
            apps = {function: parsl.python_app(function) for function in (echo, nap, pick)}
            yield types.SimpleNamespace(submit=lambda function, *args: apps[function](*args))

    return functions(open_pool, 2000)


def hyperqueue() -> Figures:
    """Commands only: it starts a new Python for each function."""
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    def run() -> None:
        with LocalCluster(worker_config=WorkerConfig(cores=WORKERS)) as cluster:
            client, job = cluster.client(), Job()
            for number in range(COMMANDS):
                job.program(["true", str(number)], stdout=None, stderr=None)
            client.wait_for_jobs([client.submit(job)])

    return {"command, us": seconds_of(run) / COMMANDS * 1e6}


def xargs() -> Figures:
    return command("xargs", "-n1", f"-P{WORKERS}", "true", text="\n".join(map(str, range(COMMANDS))))


def measure(python: str, name: str) -> Figures:
    """Some peers find their workers' programs on PATH, and their functions by importing this file."""
    script = f"import json, pool_race; print(json.dumps(pool_race.{name}()))"
    variables = [f"PATH={Path(python).parent}:/usr/bin:/bin", f"PYTHONPATH={Path(__file__).resolve().parent}"]
    with tempfile.TemporaryDirectory() as folder:
        words = ["env", *variables, python, "-c", script]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{name} failed")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"')))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bars", action="store_true")
    args = parser.parse_args()
    compileall.compile_dir(Path(__file__).parents[2] / "monarch_hpc", quiet=2)  # As pip does for the peers.
    pythons = {"ours": sys.executable} | dict.fromkeys(SPANNING + ONE_HOST_ONLY, args.peer)
    rounds = [{name: measure(python, name) for name, python in pythons.items()} for _ in range(args.rounds)]
    print(f"{'':28}" + "".join(f"{name:>12}" for name in pythons) + f"{'speed-up':>10}{'bar':>5}")
    short = []
    for figure, bar in BARS.items():
        timed = [name for name in pythons if figure in rounds[0][name]]
        row = {name: statistics.median(one[name][figure] for one in rounds) for name in timed}
        gain = min(row[name] for name in SPANNING if name in row) / max(row["ours"], 1e-9)
        cells = "".join(f"{row[name]:12.3f}" if name in row else f"{'-':>12}" for name in pythons)
        print(f"{figure:28}{cells}{gain:9.1f}x{bar or '-':>5}")
        if gain < bar:
            short.append(f"{figure} {gain:.1f}x < {bar}x")
    print("; ".join(short) or "every bar holds")
    return args.bars and bool(short)


if __name__ == "__main__":
    sys.exit(main())
