"""Reading a node's inbox.

Handing a message from one thread to another costs as much as the socket does. So a thread that has nothing to do but
wait for a call or answer is a *guest*: the kernel wakes it for the lane in place of the I/O thread, and it takes the
*turn*, which is the right to run handlers. The I/O thread does all else, and reads the lane when no guest is waiting.

The *entrance*, where shortcuts from other hosts end, is read whenever the lane is.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from socket import socket
from typing import Any

from monarch_hpc.runtime.base import files
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import bulk
from monarch_hpc.runtime.sockets.loop import Action, Timers, guarded
from monarch_hpc.runtime.sockets.transport import DONT_WAIT, LANE_BYTES, Empty, Socket, restore_inbox

_EXCLUSIVE = select.EPOLLIN | 1 << 28  # EPOLLEXCLUSIVE, a name that conda-forge's Python lacks.
_BATCH = 256


class Guest:
    """One thread's way to sleep until the lane stirs or its bell rings."""

    def __init__(self) -> None:
        self.epoll, self.thread = select.epoll(), threading.get_ident()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.epoll.register(self._bell, select.EPOLLIN | select.EPOLLET)
        weakref.finalize(self, os.close, self._bell).atexit = False

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def wake(self) -> None:
        if threading.get_ident() != self.thread:
            self.ring()

    def sleep(self, timeout: float = -1) -> bool:
        """Say whether the lane has stirred. Then it must be read, because no other thread was told."""
        events = self.epoll.poll(timeout, 4)
        return len(events) > 1 or (bool(events) and events[0][0] != self._bell)


class Inbox:
    """Runs `handlers` on the messages of an inbox and its lane, one at a time."""

    def __init__(
        self,
        inbox: Socket,
        lane: socket,
        dock: socket,
        entrance: Socket,
        handlers: dict[type, Callable[[Any], None]],
        timers: Timers,
    ) -> None:
        self._inbox, self._lane, self._handlers, self._timers = inbox, lane, handlers, timers
        self._dock, self._entrance = dock, entrance
        self._on_taken: Callable[[wire.Express], object] | None = None
        self.shared = (lane.fileno(), entrance.fileno())
        self.turn = RLock()
        self._backlog: deque[bytes] = deque()
        self._posted: deque[Action] = deque()
        self._local = threading.local()
        self._sharing = threading.Lock()
        self._next_timer = timers.heap[:1]
        self._closed = False
        self._io = Guest()
        for fd in self.shared:
            self._io.epoll.register(fd, _EXCLUSIVE)
        self._io.epoll.register(inbox.fileno(), select.EPOLLIN)
        self._io.epoll.register(dock.fileno(), select.EPOLLIN)
        self._thread = threading.Thread(target=self._serve, name="monarch-io", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def soon(self, action: Action) -> None:
        self._posted.append(action)
        self._io.ring()

    def share(self, epoll: select.epoll) -> None:
        """Have a thread that waits on `epoll` woken before the I/O thread. The kernel wakes the first to register."""
        with self._sharing:
            for fd in self.shared:
                epoll.register(fd, _EXCLUSIVE)
                self._io.epoll.unregister(fd)
                self._io.epoll.register(fd, _EXCLUSIVE)

    def open_entrance(self, on_taken: Callable[[wire.Express], object]) -> None:
        """Read the entrance from now on. `on_taken` hears of the frames that `read_answers` takes from it."""
        self._on_taken = on_taken
        self._io.ring()

    def guest(self) -> Guest:
        try:
            return self._local.guest
        except AttributeError:
            guest = self._local.guest = Guest()
            self.share(guest.epoll)
            return guest

    def read(self) -> None:
        """Handle what has come. Not for a thread that Ctrl-C may interrupt."""
        if self._closed or not self.turn.acquire(False):
            return self._io.ring()
        try:
            if not self._read_lane() or self._timers.heap[:1] != self._next_timer:
                self._io.ring()
        finally:
            self.turn.release()

    def read_answers(self, port: int, take: Callable[[int, bytes], None]) -> bool:
        """Pass a call's good answers to `take`, and say whether there was nothing else, which the I/O thread gets.

        Ctrl-C may land anywhere in here. So a frame stays in the backlog until it is taken, and taking it twice must
        be harmless.
        """
        finished = False
        try:
            with self.turn:  # One call, so that the lock is let go: see "Ctrl-C" in CONTRIBUTING.md.
                finished = self._take_answers(port, take)
        finally:
            if not finished:
                self._io.ring()
        return finished

    def _take_answers(self, port: int, take: Callable[[int, bytes], None]) -> bool:
        receive, backlog = self._lane.recv, self._backlog
        while self._on_taken and not (backlog or self._closed) and self._entrance.readable():
            backlog.append(self._entrance.recv())  # If Ctrl-C loses this frame, its copy comes.
            message = wire.decode((express := wire.decode(backlog[0])).frame)
            if type(message) is wire.Answer and message.port == port:
                take(message.rank, message.body)
                self._on_taken(express)
                backlog.clear()
        try:
            while not (backlog or self._closed):
                backlog.extend(map(receive, (LANE_BYTES,)))  # No Python runs between these two.
                message = wire.decode(backlog[0])
                if type(message) is wire.Answer and message.port == port:
                    take(message.rank, message.body)
                    backlog.clear()
        except BlockingIOError:
            return True
        return False

    def handle(self, frame: bytes, file: bulk.File | None = None) -> None:
        try:
            message = bulk.attach(frame, file, to_read=True) if file else wire.decode(frame)
            self._handlers[type(message)](message)
        except Exception:
            if not self._closed:
                traceback.print_exc()

    def _read_lane(self) -> bool:
        """Say whether the lane and the entrance are now empty."""
        receive, backlog = self._lane.recv, self._backlog
        is_empty = not self._on_taken or self._read_entrance()
        try:
            for _ in range(_BATCH):
                self.handle(backlog.popleft() if backlog else receive(LANE_BYTES))
        except BlockingIOError:
            return is_empty
        return False

    def _read_entrance(self) -> bool:
        for _ in range(_BATCH):
            if not self._entrance.readable():
                return True
            self.handle(self._entrance.recv())
        return False

    def _read_inbox(self) -> bool:
        """Say whether the inbox is now empty. ZeroMQ signals only once it has been."""
        if not self._inbox.readable():
            return True
        receive, left, frames = self._inbox.recv, _BATCH, []
        with contextlib.suppress(Empty):
            while left > 0:
                frames.append(frame := receive(DONT_WAIT))
                left -= 1 + len(frame) // 512  # Or a flood of output would keep answers waiting in the lane.
        # Receiving lets go of the GIL. Between frames, an actor would wake, run one call and sleep again each time.
        for frame in frames:
            self.handle(frame)
        return left > 0

    def _read_dock(self) -> None:
        while freight := bulk.receive(self._dock):
            self.handle(*freight[1:])
            del freight
            files.fill_reserve()

    def restore_files(self, folder: str, name: str) -> None:
        if dock := restore_inbox(folder, name, self._inbox):
            self._read_dock()
            self._io.epoll.unregister(self._dock.fileno())
            self._dock.close()
            self._dock = dock
            self._io.epoll.register(dock.fileno(), select.EPOLLIN)
        self._io.ring()  # Binding may have taken the inbox's signal.

    def _serve(self) -> None:
        only_lane = False  # The usual reason to wake, when a guest that shares a core was too slow to fall asleep.
        while not self._closed:
            with self.turn:
                while self._posted:
                    guarded(self._posted.popleft())
                is_empty = self._read_lane()
                if not only_lane:
                    is_empty &= self._read_inbox()
                    guarded(self._read_dock)
                wait = self._timers.run_due()
                self._next_timer = self._timers.heap[:1]
            only_lane = is_empty and self._io.epoll.poll(wait, 8) == [(self.shared[0], select.EPOLLIN)]

    def close(self) -> bool:
        """Stop reading, and say whether that worked: a handler may be stuck on a full terminal."""
        self._closed = True
        self._io.ring()
        self._thread.join(2)
        if self._thread.is_alive() or not self.turn.acquire(timeout=2):
            return False
        for part in (self._inbox, self._lane, self._dock, self._entrance):
            part.close()
        self.turn.release()
        return True
