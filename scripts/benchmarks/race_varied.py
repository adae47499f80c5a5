"""The workloads of race.py in which sizes vary, data is read in full, and values are plain objects.

python race_varied.py PACKAGE WORKLOAD SEED    prints one JSON object of figures; lower is better
"""

import contextlib
import dataclasses
import importlib
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch

PACKAGE, WORKLOAD, SEED = sys.argv[1:4]
api: Any = importlib.import_module(PACKAGE + ".actor")
DICE = random.Random(int(SEED))
Figures = dict[str, float]


@dataclasses.dataclass
class Sample:
    prompt: str
    tokens: list[int]
    reward: float


class Worker(api.Actor):
    @api.endpoint
    def echo(self, value: Any) -> Any:
        return value

    @api.endpoint
    def total(self, tensors: dict[str, Any]) -> float:
        torch.set_num_threads(1)
        return sum(float(tensor.sum()) for tensor in tensors.values())

    @api.endpoint
    def make(self, size: int) -> Any:
        return torch.ones(size)

    @api.endpoint
    def double(self, tensor: Any) -> float:
        return float(tensor.mul_(2)[-1])

    @api.endpoint
    def count(self, data: Any, part: Any) -> int:
        return data.count(part)

    @api.endpoint
    def stream(self, port: Any, count: int) -> None:
        for number in range(count):
            port.send(number)

    @api.endpoint
    def stream_frames(self, port: Any, sides: list[int]) -> None:
        for side in sides:
            port.send({"pixels": numpy.ones((side, side, 3), numpy.uint8), "reward": 1.0})

    @api.endpoint
    def pester(self, other: Any, count: int) -> None:
        for number in range(count):
            assert other.echo.call_one(number).get() == number

    @api.endpoint
    def refuse(self) -> None:
        raise ValueError("no")

    @api.endpoint
    def chat(self, count: int) -> None:
        for number in range(count):
            print(f"step {number} loss 0.25", flush=True)


def mean(action: Callable[[Any], Any], inputs: Iterable[Any], unit: float) -> float:
    """The mean, so that a slow path taken now and then counts. The first input warms up."""
    times = []
    for value in inputs:
        began = time.perf_counter()
        action(value)
        times.append(time.perf_counter() - began)
    return statistics.mean(times[1:]) * unit


def sizes(low: int, high: int, count: int) -> Iterator[int]:
    return (DICE.randint(low, high) for _ in range(count))


def start() -> tuple[Any, Any, Any]:
    """Return 8 procs, their actors, and an actor on another proc."""
    torch.set_num_threads(1)
    procs = api.this_host().spawn_procs(per_host={"procs": 8})
    workers, one = procs.spawn("w", Worker), api.this_host().spawn_procs(per_host={"procs": 1}).spawn("one", Worker)
    workers.echo.call(0).get()
    return procs, workers, one


def varied() -> Figures:
    procs, workers, one = start()

    def receive(count: int) -> None:
        port, receiver = api.Channel.open()
        one.stream.call_one(port, count).get()
        assert [receiver.recv().get() for _ in range(count)] == list(range(count))

    def refused(_: int) -> None:
        with contextlib.suppress(api.ActorError):
            one.refuse.call_one().get()
            raise AssertionError

    def churn(_: int) -> None:
        pair = api.this_host().spawn_procs(per_host={"procs": 2})
        pair.spawn("w", Worker).echo.call(1).get()
        pair.stop().get()

    samples = ([Sample(f"prompt {n}", list(range(k)), 0.5) for n, k in enumerate(sizes(5, 50, 200))] for _ in range(60))
    states = ({f"layer{n}": torch.ones(k) for n, k in enumerate(sizes(64, 20_000, 300))} for _ in range(8))
    tensors, arrays = map(torch.ones, sizes(1 << 18, 1 << 23, 20)), map(numpy.ones, sizes(1250, 62_500, 200))
    lengths, blobs = sizes(1 << 18, 1 << 23, 20), map(DICE.randbytes, sizes(1 << 20, 8 << 20, 20))
    ranks = sizes(0, 7, 500)
    return {
        "200 dataclasses, us": mean(lambda batch: one.echo.call_one(batch).get(), samples, 1e6),
        "state dict of 300 tensors, ms": mean(lambda state: one.total.call_one(state).get(), states, 1e3),
        "tensor of 1-32 MiB summed, ms": mean(lambda sent: one.total.call_one({"t": sent}).get(), tensors, 1e3),
        "tensor of 1-32 MiB returned, ms": mean(lambda size: one.make.call_one(size).get().sum(), lengths, 1e3),
        "array of 10-500 KiB echoed, us": mean(lambda array: one.echo.call_one(array).get().sum(), arrays, 1e6),
        "bytes of 1-8 MiB, ms": mean(lambda data: one.count.call_one(data, 1).get(), blobs, 1e3),
        "port message, us": mean(receive, [2000] * 3, 1e6 / 2000),
        "call to one of 8 by slice, us": mean(lambda at: workers.slice(procs=at).echo.call_one(at).get(), ranks, 1e6),
        "8 actors call one, us": mean(lambda count: workers.pester.call(one, count).get(), [100] * 3, 1e6 / 800),
        "call that raises, us": mean(refused, range(200), 1e6),
        "printed line, us": mean(lambda count: one.chat.call_one(count).get(), [5000] * 3, 1e6 / 5000),
        "spawn an actor on 8 procs, ms": mean(
            lambda n: procs.spawn(f"a{n}", Worker).echo.call(n).get(), range(15), 1e3
        ),
        "spawn and stop 2 procs, ms": mean(churn, range(4), 1e3),
    }


def patterns() -> Figures:
    _, workers, one = start()

    def pipelined(batch: list[Any]) -> None:
        for future in [one.echo.call_one(array) for array in batch]:
            future.get().sum()

    def receive(sides: list[int]) -> None:
        port, receiver = api.Channel.open()
        sent = one.stream_frames.call_one(port, sides)
        assert [len(receiver.recv().get()["pixels"]) for _ in sides] == sides
        sent.get()

    def gather(size: int) -> None:
        assert sum(float(tensor.sum()) for tensor in workers.make.call(size).get().values()) == 8 * size

    casts, changed = (map(torch.ones, sizes(1 << 18, 1 << 22, 20)) for _ in range(2))
    batches = (list(map(numpy.ones, sizes(1250, 62_500, 100))) for _ in range(5))
    episodes, texts = (list(sizes(32, 256, 300)) for _ in range(4)), ("ab " * n for n in sizes(1000, 300_000, 50))
    return {
        "1-16 MiB cast to 8 and summed, ms": mean(lambda sent: workers.total.call({"t": sent}).get(), casts, 1e3),
        "0.1-4 MiB from each of 8, ms": mean(gather, sizes(25_000, 1 << 20, 20), 1e3),
        "1-16 MiB changed in place, ms": mean(lambda sent: one.double.call_one(sent).get(), changed, 1e3),
        "pipelined array of 10-500 KiB, us": mean(pipelined, batches, 1e6 / 100),
        "image on a channel, us": mean(receive, episodes, 1e6 / 300),
        "text of 3-900 kB, us": mean(lambda text: one.count.call_one(text, "c").get(), texts, 1e6),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[WORKLOAD]()), flush=True)
