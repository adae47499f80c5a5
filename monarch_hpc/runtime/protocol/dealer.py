"""Deals tasks to hosts, for `endpoint.map` and the task pool. It has no clock, thread or socket.

Tasks with equal needs wait in one queue, and the queue with the oldest task goes first. One that finds no room *claims*
the resources that it lacks, so that younger and smaller tasks cannot keep it waiting. Each queue knows the hosts that
may have room for it, so a deal costs the same for any number of tasks and hosts.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

BATCH_SECONDS = 0.1
_LEAST_SECONDS = 0.002  # To split less work than this costs more than it saves.
_MOST_IN_BATCH = 1024
_ROUNDS = 4  # The waiting tasks must last each worker for so many batches.
_SLACK = 1e-6  # So that ten tenths fit in one.
_MANY = 1 << 40


class TaskNeeds(NamedTuple):
    """What a task holds for each of its ranks. `mem` is in MiB, and `gpus` is whole or less than 1."""

    cpus: float = 1
    gpus: float = 0
    mem: int = 0
    seconds: float = 0
    ranks: int = 1


class Size(NamedTuple):
    cpus: float = 1
    gpus: float = 0
    mem: float = math.inf

    def seats(self, needs: TaskNeeds) -> int:
        """Return how many ranks fit in this much."""
        count = self.cpus / needs.cpus
        if needs.gpus:
            count = min(count, self.gpus * int(1 / needs.gpus + _SLACK) if needs.gpus < 1 else self.gpus / needs.gpus)
        return int(min(count, self.mem / needs.mem if needs.mem else _MANY) + _SLACK)


class Pace:
    """How long tasks of one kind take. While that is unknown, each is dealt alone."""

    seconds = math.inf

    def note(self, seconds: float) -> None:
        self.seconds = seconds if self.seconds == math.inf else (self.seconds + seconds) / 2


class DealtTask:
    __slots__ = ("avoid", "losses", "needs", "number", "pace", "retries")
    number: int  # Its place in the order of arrival.

    def __init__(self, needs: TaskNeeds, pace: Pace, retries: int = 0, losses: int = 0) -> None:
        """It may run again `retries` times after failures of its own, and `losses` more times after its host's."""
        self.needs, self.pace, self.retries, self.losses = needs, pace, retries, losses
        self.avoid: DealtHost | None = None  # Where it has just failed.


class DealtHost:
    def __init__(self, size: Size, ends_at: float = math.inf) -> None:
        self.size, self.ends_at = size, ends_at
        self.cpus, self.gpus, self.mem = size.cpus, [1.0] * int(size.gpus), size.mem  # What is free.
        self.deals = 0
        self.most_deals = _MANY  # Change it through `Dealer.limit`.
        self.is_closed = False  # It takes no more tasks, for good.

    def _takes(self, needs: TaskNeeds, now: float) -> bool:
        return not self.is_closed and (not needs.seconds or now + needs.seconds <= self.ends_at)

    def seats(self, needs: TaskNeeds, now: float) -> int:
        """Return how many ranks would fit if it were idle."""
        return self.size.seats(needs) if self._takes(needs, now) else 0

    def room(self, needs: TaskNeeds, now: float, claimed: Size | None = None) -> int:
        """Return how many more ranks fit."""
        if self.deals >= self.most_deals or not self._takes(needs, now):
            return 0
        cpus, gpus, mem = claimed or (0, 0, 0)
        count = (self.cpus - cpus) / needs.cpus
        if needs.mem:
            count = min(count, (self.mem - mem) / needs.mem)
        if needs.gpus:
            share = min(needs.gpus, 1)
            shares = sum(int(free / share + _SLACK) for free in self.gpus)
            count = min(count, shares / max(needs.gpus, 1), (sum(self.gpus) - gpus) / needs.gpus)
        return max(int(count + _SLACK), 0)

    def take(self, needs: TaskNeeds) -> tuple[int, ...]:
        """Seat one rank, and return its GPUs. A share goes to the fullest GPU, which keeps others whole."""
        self.cpus -= needs.cpus
        self.mem -= needs.mem
        if not needs.gpus:
            return ()
        share = min(needs.gpus, 1)
        fitting = sorted((round(free, 6), index) for index, free in enumerate(self.gpus) if free + _SLACK >= share)
        chosen = tuple(index for _, index in fitting[: math.ceil(needs.gpus)])
        for index in chosen:
            self.gpus[index] -= share
        return chosen

    def give(self, needs: TaskNeeds, gpus: tuple[int, ...]) -> None:
        self.cpus += needs.cpus
        self.mem += needs.mem
        for index in gpus:
            self.gpus[index] += min(needs.gpus, 1)


T = TypeVar("T", bound=DealtTask)
H = TypeVar("H", bound=DealtHost)


class Deal(Generic[T, H]):
    """Tasks that run one after another, and for each rank its host and GPUs. A host's ranks are neighbours."""

    __slots__ = ("needs", "seats", "tasks")

    def __init__(self, tasks: list[T], seats: list[tuple[H, tuple[int, ...]]]) -> None:
        self.tasks, self.seats, self.needs = tasks, seats, tasks[0].needs


class _Queue(Generic[T, H]):
    def __init__(self, needs: TaskNeeds, avoid: DealtHost | None, hosts: dict[H, None]) -> None:
        self.needs, self.avoid = needs, avoid
        self.tasks: deque[T] = deque()
        self.open = hosts.copy()  # The last is tried first, so that spare hosts stay idle.
        self.claim: dict[H, int] = {}


class Dealer(Generic[T, H]):
    """Has at most `most` deals out at once. One holds up to `batch_seconds` of tasks whose pace is known."""

    def __init__(self, most: int | None = None, batch_seconds: float = BATCH_SECONDS) -> None:
        self.most, self.batch_seconds = most or _MANY, batch_seconds
        self.hosts: dict[H, None] = {}
        self._open: dict[H, None] = {}  # Those with a CPU to spare, from which a new queue starts.
        self.waiting = self.deals = 0
        self._queues: dict[tuple[TaskNeeds, DealtHost | None], _Queue[T, H]] = {}
        self._widths: dict[TaskNeeds, int] = {}
        self._numbers = itertools.count()

    def add_host(self, host: H) -> None:
        self.hosts[host] = None
        self._widths.clear()
        self._reopen(host)

    def remove_host(self, host: H) -> None:
        """Its deals must still be released."""
        del self.hosts[host]
        self._open.pop(host, None)
        self._widths.clear()
        for queue in self._queues.values():
            queue.open.pop(host, None)

    def limit(self, host: H, most_deals: int | None) -> None:
        host.most_deals = _MANY if most_deals is None else most_deals
        self._reopen(host)

    def _reopen(self, host: H) -> None:
        if host in self.hosts:
            self._open[host] = None
            for queue in self._queues.values():
                queue.open[host] = None

    def _queue_for(self, task: T) -> deque[T]:
        key = task.needs, task.avoid
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue(*key, self._open))
        return queue.tasks

    def add(self, task: T) -> None:
        task.number = next(self._numbers)
        self.waiting += 1
        self._queue_for(task).append(task)

    def give_back(self, tasks: Sequence[T]) -> None:
        """Have tasks that were dealt, and have not run, go first."""
        self.waiting += len(tasks)
        for task in reversed(tasks):
            self._queue_for(task).appendleft(task)

    def retry(self, task: T, host: H, is_lost: bool = False) -> bool:
        """Have a task that has failed go first, on another host if there is one. Say whether it had a try left."""
        if is_lost and task.losses:
            task.losses -= 1
        elif task.retries:
            task.retries -= 1
        else:
            return False
        task.avoid = host if host in self.hosts and task.needs.ranks == 1 else None
        self.give_back([task])
        return True

    def withdraw(self, is_unwanted: Callable[[T], object]) -> list[T]:
        """Take waiting tasks away, and return them."""
        found: list[T] = []
        for key, queue in list(self._queues.items()):
            tasks, queue.tasks = queue.tasks, deque()
            for task in tasks:
                (found if is_unwanted(task) else queue.tasks).append(task)
            if not queue.tasks:
                del self._queues[key]
        self.waiting -= len(found)
        return found

    def backlog(self) -> Iterator[tuple[TaskNeeds, int]]:
        """Yield what waiting tasks need, with their number."""
        return ((queue.needs, len(queue.tasks)) for queue in self._queues.values())

    def release(self, deal: Deal[T, H]) -> None:
        self.deals -= 1
        for host, gpus in deal.seats:
            host.give(deal.needs, gpus)
        for host in {host for host, _ in deal.seats}:
            host.deals -= 1
            self._reopen(host)

    def deal(self, now: float) -> list[Deal[T, H]]:
        """Return all that can start now."""
        deals: list[Deal[T, H]] = []
        claimed: dict[H, Size] = {}
        ahead = [(queue.tasks[0].number, key) for key, queue in self._queues.items()]
        heapq.heapify(ahead)
        while ahead and self.deals < self.most:
            queue = self._queues[key := heapq.heappop(ahead)[1]]
            if counts := self._find_room(queue, now, claimed):
                seats = [(host, host.take(queue.needs)) for host, count in counts.items() for _ in range(count)]
                for host in counts:
                    host.deals += 1
                    if host.cpus < _SLACK:
                        del self._open[host]
                self.deals += 1
                deals.append(Deal(self._batch(queue), seats))
                if queue.tasks:
                    heapq.heappush(ahead, (queue.tasks[0].number, key))
                else:
                    del self._queues[key]
            elif ahead:
                self._claim(queue, now, claimed)
        return deals

    def _avoided(self, queue: _Queue[T, H], now: float) -> DealtHost | None:
        others = (host for host in self.hosts if host is not queue.avoid and host.most_deals)
        return queue.avoid if queue.avoid and any(host.seats(queue.needs, now) for host in others) else None

    def _find_room(self, queue: _Queue[T, H], now: float, claimed: dict[H, Size]) -> dict[H, int]:
        needs, avoided = queue.needs, self._avoided(queue, now) if queue.avoid else None
        rooms, full = {}, []
        for host in reversed(queue.open):
            if host is avoided:
                continue
            if room := host.room(needs, now, claimed.get(host)):
                rooms[host] = room
                if room >= needs.ranks:
                    rooms = {host: needs.ranks}
                    break
            elif host not in claimed:
                full.append(host)
        for host in full:
            del queue.open[host]
        if needs.ranks == 1:
            return rooms
        return _spread(needs.ranks, sorted(rooms.items(), key=lambda pair: -pair[1]))

    def _claim(self, queue: _Queue[T, H], now: float, claimed: dict[H, Size]) -> None:
        """The claim stays on the same hosts, so that they drain."""
        needs, avoided = queue.needs, self._avoided(queue, now)

        def seats(host: H) -> int:
            return host.seats(needs, now) if host in self.hosts and host.most_deals and host is not avoided else 0

        if not (queue.claim and all(map(seats, queue.claim))):
            emptiest = sorted(self.hosts, key=lambda host: (host in claimed, -sum(host.gpus) * needs.gpus, -host.cpus))
            queue.claim = _spread(needs.ranks, ((host, seats(host)) for host in emptiest))
        for host, count in queue.claim.items():
            cpus, gpus, mem = claimed.get(host, (0, 0, 0))
            claimed[host] = Size(cpus + count * needs.cpus, gpus + count * needs.gpus, mem + count * needs.mem)

    def width(self, needs: TaskNeeds) -> int:
        """Return how many such tasks can run at once."""
        if needs not in self._widths:
            if len(self._widths) > _MOST_IN_BATCH:
                self._widths.clear()
            self._widths[needs] = min(self.most, sum(host.size.seats(needs) for host in self.hosts) // needs.ranks)
        return self._widths[needs]

    def _batch(self, queue: _Queue[T, H]) -> list[T]:
        """Batches shrink as the queue does, so that all workers finish together."""
        tasks = queue.tasks
        batch = [tasks.popleft()]
        seconds = batch[0].pace.seconds
        if tasks and seconds < self.batch_seconds and queue.needs.ranks == 1:
            share = len(tasks) // (_ROUNDS * self.width(queue.needs))
            for taken in range(min(len(tasks), _MOST_IN_BATCH - 1)):
                seconds += tasks[0].pace.seconds
                if seconds > (self.batch_seconds if taken < share else min(self.batch_seconds, _LEAST_SECONDS)):
                    break
                batch.append(tasks.popleft())
        self.waiting -= len(batch)
        return batch


def _spread(ranks: int, rooms: Iterable[tuple[H, int]]) -> dict[H, int]:
    """Return the ranks of each host; nothing if they do not all fit."""
    counts = {}
    for host, room in rooms:
        if room:
            counts[host] = min(room, ranks)
            if (ranks := ranks - room) <= 0:
                return counts
    return {}
