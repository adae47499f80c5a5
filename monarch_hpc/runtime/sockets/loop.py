"""Timers, a thread for jobs that may block, and the daemon's one loop."""

from __future__ import annotations

import heapq
import itertools
import os
import select
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from monarch_hpc.runtime.sockets.transport import Socket

Action = Callable[[], Any]
_SPIN, _SLOW_YIELD, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.00003, 0.0001, 0.25
_EVENTS = 64


def guarded(action: Action) -> None:
    """Run one step of a loop that others depend on: a bug in it is shown, and the loop goes on."""
    try:
        action()
    except Exception:
        traceback.print_exc()


class JobThread(threading.Thread):
    """Runs jobs in turn. Start it early, since no thread can start while the interpreter exits.

    It holds nothing between jobs. Python never frees what a daemon thread holds, and if that leads to the script's
    globals, the files that the script has left open lose their last writes.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.jobs: SimpleQueue[Action] = SimpleQueue()

    def run(self) -> None:
        while True:
            guarded(self.jobs.get())


class Timers:
    """Actions that are due later. For one thread."""

    def __init__(self) -> None:
        self.heap: list[tuple[float, int, Action]] = []
        self._numbers = itertools.count()

    def later(self, delay: float, action: Action) -> None:
        heapq.heappush(self.heap, (time.monotonic() + delay, next(self._numbers), action))

    def every(self, period: float, action: Action) -> None:
        """Repeat an action. After a pause of this process it runs once, so counting runs measures time awake."""

        def repeat() -> None:
            self.later(period, repeat)
            action()

        self.later(period, repeat)

    def run_due(self) -> float:
        """Run what is due, and return the seconds until the next is; an hour if there is none."""
        while self.heap:
            left = self.heap[0][0] - time.monotonic()
            if left > 0:
                return min(left, 3600)
            guarded(heapq.heappop(self.heap)[2])
        return 3600


class Poller:
    """Waits for events. While they follow each other closely it spins first: waking a core costs more than a message.

    That helps only while no other thread wants the core. A slow yield shows that one does.
    """

    def __init__(self, epoll: select.epoll) -> None:
        self._poll, self._is_busy = epoll.poll, False
        self._crowded_until, self._pause = 0.0, _SHORTEST_PAUSE

    def wait(self, timeout: float) -> list[tuple[int, int]]:
        if not timeout:
            return self._poll(0, _EVENTS)
        began = time.monotonic()
        if self._is_busy and began > self._crowded_until and (events := self._spin(began)):
            return events
        events = self._poll(timeout, _EVENTS)
        self._is_busy = time.monotonic() < began + _SPIN
        return events

    def _spin(self, now: float) -> list[tuple[int, int]]:
        poll, end = self._poll, now + _SPIN
        while not (events := poll(0, _EVENTS)) and now < end:
            os.sched_yield()
            last, now = now, time.monotonic()
            if now > last + _SLOW_YIELD:
                self._crowded_until, self._pause = now + self._pause, min(8 * self._pause, _LONGEST_PAUSE)
                return []
            self._pause = max(0.9 * self._pause, _SHORTEST_PAUSE)
        return events


class Loop(Timers):
    """Waits for sockets, pipes, signals and timers."""

    _BATCH = 256

    def __init__(self) -> None:
        super().__init__()
        self._epoll = select.epoll()
        self._readers: dict[int, Action] = {}
        self._sockets: dict[Socket, Action] = {}
        self.touched: set[Socket] = set()
        self._posted: deque[Action] = deque()
        self._signals: dict[int, Any] = {}
        self._poller = Poller(self._epoll)
        self._wakeup_fd, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.add_reader(self._wakeup_fd, self._run_posted)

    def add_reader(self, fd: int, action: Action) -> None:
        self._readers[fd] = action
        self._epoll.register(fd, select.EPOLLIN)

    def remove_reader(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._epoll.unregister(fd)

    def add_socket(self, socket: Socket, receive: Action) -> None:
        """Call `receive` for each message. Whoever sends on the socket must add it to `touched`."""
        self._sockets[socket] = receive
        self.touched.add(socket)
        self.add_reader(socket.fileno(), partial(self.touched.add, socket))

    def remove_socket(self, socket: Socket) -> None:
        del self._sockets[socket]
        self.remove_reader(socket.fileno())

    def soon(self, action: Action) -> None:
        """Run an action in the loop. Any thread or signal handler may call this."""
        self._posted.append(action)
        if self._wakeup_writer >= 0 and len(self._posted) < 1000:
            os.write(self._wakeup_writer, b"!")

    def on_signal(self, signum: int, action: Action) -> None:
        self._signals.setdefault(signum, signal.signal(signum, lambda *_: self.soon(action)))
        signal.set_wakeup_fd(self._wakeup_writer)

    def _run_posted(self) -> None:
        os.read(self._wakeup_fd, 4096)
        while self._posted:
            guarded(self._posted.popleft())

    def turn(self) -> None:
        wait, touched = self.run_due(), self.touched
        for fd, _ in self._epoll.poll(0, 256) if touched else self._poller.wait(wait):
            if action := self._readers.get(fd):
                guarded(action)
        rounds = self._BATCH  # A flood must not starve timers and pipes.
        while touched and (rounds := rounds - 1):
            for socket in tuple(touched):
                if (receive := self._sockets.get(socket)) and socket.readable():
                    guarded(receive)
                else:
                    touched.discard(socket)

    def close(self) -> None:
        for signum, previous in self._signals.items():
            signal.signal(signum, previous)
            signal.set_wakeup_fd(-1)
        writer, self._wakeup_writer = self._wakeup_writer, -1
        os.close(writer)
        os.close(self._wakeup_fd)
        self._epoll.close()
