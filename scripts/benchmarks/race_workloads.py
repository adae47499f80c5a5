"""The workloads of race.py, through the public API alone.

python race_workloads.py PACKAGE WORKLOAD    prints one JSON object of figures; lower is better
"""

import importlib
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

PACKAGE, WORKLOAD = sys.argv[1:3]
STARTED = time.perf_counter()
api: Any = importlib.import_module(PACKAGE + ".actor")
MIB = 1 << 20
TRUST = "trust_all_connections"
Figures = dict[str, float]


class Worker(api.Actor):
    def __init__(self) -> None:
        self.count = 0

    @api.endpoint
    def echo(self, value: Any) -> Any:
        return value

    @api.endpoint
    def bump(self) -> None:
        self.count += 1

    @api.endpoint
    def total(self) -> int:
        return self.count

    @api.endpoint
    def last(self, tensor: Any) -> float:
        return float(tensor[-1])

    @api.endpoint
    def use_torch(self) -> int:
        import torch

        return int(torch.ones(3).sum())


class AsyncWorker(api.Actor):
    @api.endpoint
    async def echo(self, value: Any) -> Any:
        return value

    @api.endpoint
    async def relay(self, other: Any, calls: int) -> float:
        start = time.perf_counter()
        for i in range(calls):
            assert await other.echo.call_one(i) == i
        return (time.perf_counter() - start) / calls

    @api.endpoint
    async def offer(self, size: int) -> Any:
        import torch

        self.data = torch.full((size,), 7, dtype=torch.uint8)
        return importlib.import_module(PACKAGE + ".rdma").RDMABuffer(self.data)

    @api.endpoint
    async def pull(self, buffer: Any, size: int) -> float:
        import torch

        into, times = torch.zeros(size, dtype=torch.uint8), []
        for _ in range(4):
            into[-1] = 0
            start = time.perf_counter()
            await buffer.read_into(into, timeout=60)
            times.append(time.perf_counter() - start)
            assert into[-1] == 7
        return statistics.median(times[1:])


class NodeWorker(AsyncWorker):
    """Times a large argument, and a plain socket between the same two procs."""

    @api.endpoint
    async def last(self, tensor: Any) -> int:
        return int(tensor[::4096].min())  # Every page has to be there.

    @api.endpoint
    async def push(self, other: Any) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            assert await other.last.call_one(self.data) == 7
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    @api.endpoint
    async def listen(self) -> tuple[str, int]:
        self.listener = socket.create_server((socket.gethostname(), 0))
        return socket.gethostname(), self.listener.getsockname()[1]

    @api.endpoint
    async def serve(self) -> None:
        with self.listener.accept()[0] as connection:
            while connection.recv(1):
                connection.sendall(self.data.numpy().data)

    @api.endpoint
    async def copy(self, address: tuple[str, int], size: int) -> tuple[float, float]:
        """Return the time into new memory, which an argument needs, and into old memory, as for a buffer."""
        import torch

        def receive(into: Any) -> None:
            connection.sendall(b"?")
            assert connection.recv_into(into.numpy().data, size, socket.MSG_WAITALL) == size

        old = torch.zeros(size, dtype=torch.uint8)
        with socket.create_connection(address) as connection:
            return median_s(lambda: receive(torch.empty_like(old)), 3, 1), median_s(lambda: receive(old), 3, 1)


def spawn(procs: int, cls: type = Worker) -> Any:
    return api.this_host().spawn_procs(per_host={"procs": procs}).spawn("w", cls)


def median_s(action: Callable[[], Any], repeats: int, warmup: int = 3) -> float:
    times = []
    for _ in range(warmup + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmup:])


def start() -> Figures:
    workers = spawn(8)
    assert list(workers.echo.call(1).get().values()) == [1] * 8
    ready = time.perf_counter() - STARTED
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    memory = sum(p.memory_full_info().pss for p in family) / MIB
    time.sleep(1)
    before = sum(sum(p.cpu_times()[:2]) for p in family)
    time.sleep(3)
    idle = (sum(sum(p.cpu_times()[:2]) for p in family) - before) / 3
    return {"start 8 procs, s": ready, "memory 8 procs, MiB": memory, "idle 8 procs, % core": idle * 100}


def start_torch() -> Figures:
    import torch  # noqa: F401  A training script has it loaded.

    assert list(spawn(8).use_torch.call().get().values()) == [3] * 8
    ready = time.perf_counter() - STARTED
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    memory = sum(p.memory_full_info().pss for p in family) / MIB
    return {"start 8 torch procs, s": ready, "memory 8 torch procs, MiB": memory}


def calls() -> Figures:
    worker = spawn(1)
    trip = median_s(lambda: worker.echo.call_one(1).get(), 1500, 200)

    def pipelined() -> None:
        futures = [worker.echo.call_one(i) for i in range(2000)]
        assert [f.get() for f in futures] == list(range(2000))

    def one_way() -> None:
        for _ in range(5000):
            worker.bump.broadcast()
        assert worker.total.call_one().get() % 5000 == 0

    a, b = spawn(1, AsyncWorker), spawn(1, AsyncWorker)
    a.relay.call_one(b, 100).get()
    return {
        "round trip, us": trip * 1e6,
        "pipelined call, us": median_s(pipelined, 3, 1) / 2000 * 1e6,
        "one-way message, us": median_s(one_way, 3, 1) / 5000 * 1e6,
        "actor to actor, us": a.relay.call_one(b, 1500).get() * 1e6,
    }


def fan_out() -> Figures:
    workers = spawn(32)
    return {"call 32 procs, ms": median_s(lambda: workers.echo.call(1).get(), 100, 10) * 1e3}


def payloads() -> Figures:
    import torch

    workers = spawn(4)
    one, big, small = workers.slice(procs=0), torch.ones(16 * MIB), torch.ones(256)
    return {
        "1 KiB tensor echo, us": median_s(lambda: one.echo.call_one(small).get(), 300, 30) * 1e6,
        "64 MiB to 1 proc, ms": median_s(lambda: one.last.call_one(big).get(), 5, 2) * 1e3,
        "64 MiB to 4 procs, ms": median_s(lambda: workers.last.call(big).get(), 5, 2) * 1e3,
    }


def rdma() -> Figures:
    owner, reader = spawn(1, AsyncWorker), spawn(1, AsyncWorker)
    buffer = owner.offer.call_one(256 * MIB).get()
    return {"RDMABuffer 256 MiB, ms": reader.pull.call_one(buffer, 256 * MIB).get() * 1e3}


def dispatch() -> Figures:
    import torch

    engine = importlib.import_module(PACKAGE)
    with api.this_host().spawn_procs(per_host={"gpus": 1}).activate():

        def adds() -> None:
            a, b = torch.zeros(100, 100), torch.ones(100, 100)
            for _ in range(2000):
                a = a + b
            result = engine.inspect(a)
            with engine.no_mesh.activate():
                assert result[0, 0] == 2000

        return {"tensor op, us": median_s(adds, 3, 1) / 2000 * 1e6}


def nodes() -> Figures:
    """Between two nodes of a SLURM cluster. Run this on its login node."""
    port, size = random.randrange(20000, 30000), 256 * MIB
    serve = (
        f"import socket, {PACKAGE}.actor as api; print(name := socket.gethostname(), flush=True); "
        f"api.run_worker_loop_forever(address=f'tcp://{{name}}:{port}', ca={TRUST!r})"
    )
    command = ["srun", "--nodes=2", "--exclusive", "--time=10", sys.executable, "-c", serve]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout
            api.enable_transport("tcp")
            urls = [f"tcp://{job.stdout.readline().strip()}:{port}" for _ in range(2)]
            procs = api.attach_to_workers(workers=urls, ca=TRUST).spawn_procs()
            workers = procs.spawn("w", NodeWorker)
            a, b = workers.slice(hosts=0), workers.slice(hosts=1)
            a.relay.call_one(b, 100).get()
            trip = a.relay.call_one(b, 1000).get()
            buffer, address = a.offer.call_one(size).get(), a.listen.call_one().get()
            a.serve.broadcast()
            into_new, into_old = b.copy.call_one(address, size).get()
            argument, read = a.push.call_one(b).get(), b.pull.call_one(buffer, size).get()
            procs.stop().get()
        finally:
            job.terminate()
    return {
        "nodes: round trip, us": trip * 1e6,
        "nodes: 256 MiB argument, ms": argument * 1e3,
        "nodes: 256 MiB read, ms": read * 1e3,
        "socket to new memory, ms": into_new * 1e3,
        "socket to old memory, ms": into_old * 1e3,
    }


if __name__ == "__main__":
    print(json.dumps(globals()[WORKLOAD]()), flush=True)
