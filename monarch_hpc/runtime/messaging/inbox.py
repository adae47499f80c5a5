"""Reading a process's inbox.

Handing a message from one thread to another costs as much as the socket does. So a thread that has nothing to do but
wait for a call or answer is a *waiter*: the kernel wakes it for the datagram socket in place of the I/O thread, and it
takes the dispatch lock, which is the right to run handlers. The I/O thread does all else, and reads that socket when
there is no waiter. The socket at which shortcuts from other hosts end is read whenever that one is.

A waiter that spins, or runs one short call after another, is not asleep, so the kernel would wake the I/O thread for
each message. That thread then *stands back*: it stops watching those sockets, and looks at them every 5 ms.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from monarch_hpc.runtime.base import files, system
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import bulk, transport
from monarch_hpc.runtime.sockets.loop import Action, Poller, Timers, guarded
from monarch_hpc.runtime.sockets.memory import File
from monarch_hpc.runtime.sockets.received import BulkReceiver
from monarch_hpc.runtime.sockets.transport import DATAGRAM_BYTES, DONT_WAIT, Empty, Transport

_EXCLUSIVE = select.EPOLLIN | 1 << 28  # EPOLLEXCLUSIVE, a name that conda-forge's Python lacks.
_BATCH = 256
_LOOK_EVERY, _STAY = 0.005, 0.25  # Once it has proved to be needed, the I/O thread stays for so long.
Handlers = dict[type, Callable[[Any], None]]


class Waiter:
    """One thread's way to sleep until the datagram socket stirs or it is notified."""

    def __init__(self) -> None:
        self.epoll, self.thread = select.epoll(), threading.get_ident()
        self._wait = Poller(self.epoll).wait
        self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.epoll.register(self._wakeup_fd, select.EPOLLIN | select.EPOLLET)
        weakref.finalize(self, os.close, self._wakeup_fd).atexit = False

    def notify(self) -> None:
        os.eventfd_write(self._wakeup_fd, 1)

    def wake(self) -> None:
        if threading.get_ident() != self.thread:
            self.notify()

    def sleep(self, timeout: float = -1) -> bool:
        """Say whether the datagram socket has stirred. Then it must be read, because no other thread was told."""
        events = self._wait(timeout)
        return len(events) > 1 or (bool(events) and events[0][0] != self._wakeup_fd)


class Inbox:
    """Runs `handlers` on the messages of an inbox and its datagram socket, one at a time."""

    def __init__(self, sockets: Transport, folder: str, name: str, handlers: Handlers, timers: Timers) -> None:
        self._folder, self._name, self._handlers, self._timers = folder, name, handlers, timers
        self.shortcut_socket = sockets.one_way(sends=False)
        self._inbox, self._datagrams, self._fd_socket = sockets.inbox(folder, name)
        self._on_taken: Callable[[wire.ShortcutFrame], object] | None = None
        self.shared = (self._datagrams.fileno(), self.shortcut_socket.fileno())
        self.dispatch_lock = RLock()
        self._bulk = BulkReceiver(timers.later)
        self._backlog: deque[bytes] = deque()
        self._posted: deque[Action] = deque()
        self._local = threading.local()
        self._sharing = threading.Lock()
        self._next_timer = timers.heap[:1]
        self._closed = self._stands_back = False
        self._waiter_has_read = self._was_awaited = False  # Somebody may wait for what is no call.
        self._stays_until = 0.0
        self._io = Waiter()
        self._deputies: weakref.WeakSet[Waiter] = weakref.WeakSet()
        for fd in self.shared:
            self._io.epoll.register(fd, _EXCLUSIVE)
        self._io.epoll.register(self._inbox.fileno(), select.EPOLLIN)
        self._io.epoll.register(self._fd_socket.fileno(), select.EPOLLIN)
        timers.every(2, self._restore_files)
        self.thread = threading.Thread(target=self._serve, name="monarch-io", daemon=True)

    def soon(self, action: Action) -> None:
        self._posted.append(action)
        self._io.notify()

    def share(self, epoll: select.epoll) -> None:
        """Have a thread that waits on `epoll` woken before the I/O thread. The kernel wakes the first to register."""
        with self._sharing:
            for fd in self.shared:
                epoll.register(fd, _EXCLUSIVE)
                for waiter in (*self._deputies, *[self._io] * (not self._stands_back)):
                    waiter.epoll.unregister(fd)
                    waiter.epoll.register(fd, _EXCLUSIVE)

    def deputy(self) -> Waiter:
        """Return a waiter for this thread that is woken after all others, but before the I/O thread."""
        self.share((waiter := Waiter()).epoll)
        with self._sharing:
            self._deputies.add(waiter)
        return waiter

    def open_shortcut_socket(self, on_taken: Callable[[wire.ShortcutFrame], object]) -> None:
        """Read the shortcut socket from now on. `on_taken` hears of the frames that `read_answers` takes from it."""
        self._on_taken = on_taken
        self._io.notify()

    def waiter(self) -> Waiter:
        try:
            return self._local.waiter
        except AttributeError:
            waiter = self._local.waiter = Waiter()
            self.share(waiter.epoll)
            return waiter

    def read(self) -> None:
        """Handle what has come. Not for a thread that Ctrl-C may interrupt."""
        # Until the socket is read this thread cannot sleep, so it would take the GIL from the lock's holder.
        if self._closed or not self.dispatch_lock.acquire(True, _LOOK_EVERY):
            return self._io.notify()
        try:
            self._waiter_has_read = True
            if not self._read_datagrams() or self._timers.heap[:1] != self._next_timer:
                self._io.notify()
        finally:
            self.dispatch_lock.release()

    def read_answers(self, port: int, take: Callable[[wire.Answer], bool]) -> bool:
        """Offer a call's answers to `take`, and say whether there was nothing else, which the I/O thread gets.

        Ctrl-C may land anywhere in here. So a frame stays in the backlog until it is taken, and taking it twice must
        be harmless.
        """
        finished, self._waiter_has_read = False, True
        try:
            with self.dispatch_lock:  # One call, so that the lock is let go: see "Ctrl-C" in CONTRIBUTING.md.
                finished = self._take_answers(port, take)
        finally:
            if not finished:
                self._io.notify()
        return finished

    def _take_answers(self, port: int, take: Callable[[wire.Answer], bool]) -> bool:
        receive, backlog = self._datagrams.recv, self._backlog
        while self._on_taken and not (backlog or self._closed) and self.shortcut_socket.readable():
            backlog.append(self.shortcut_socket.recv())  # If Ctrl-C loses this frame, its copy comes.
            message = wire.decode((sent := wire.decode(backlog[0])).frame)
            if type(message) is wire.Answer and message.port == port and take(message):
                self._on_taken(sent)
                backlog.clear()
        try:
            while not (backlog or self._closed):
                backlog.extend(map(receive, (DATAGRAM_BYTES,)))  # No Python runs between these two.
                message = self._bulk.decode(backlog[0])
                if type(message) is wire.Answer and message.port == port and take(message):
                    backlog.clear()
        except BlockingIOError:
            return True
        return False

    def handle(self, frame: bytes, file: File | None = None) -> None:
        try:
            message = self._bulk.attach(frame, file) if file else self._bulk.decode(frame)
            if (kind := type(message)) is not wire.Call:
                self._was_awaited = True
            self._handlers[kind](message)
        except Exception:
            if not self._closed:
                traceback.print_exc()

    def _read_datagrams(self) -> bool:
        """Say whether the datagram socket and the shortcut socket are now empty."""
        receive, backlog = self._datagrams.recv, self._backlog
        is_empty = not self._on_taken or self._read_shortcut_socket()
        try:
            for _ in range(_BATCH):
                self.handle(backlog.popleft() if backlog else receive(DATAGRAM_BYTES))
        except BlockingIOError:
            return is_empty
        return False

    def _read_shortcut_socket(self) -> bool:
        for _ in range(_BATCH):
            if not self.shortcut_socket.readable():
                return True
            self.handle(self.shortcut_socket.recv())
        return False

    def _read_inbox(self) -> bool:
        """Say whether the inbox is now empty. ZeroMQ signals only once it has been."""
        if not self._inbox.readable():
            return True
        receive, left, frames = self._inbox.recv, _BATCH, []
        with contextlib.suppress(Empty):
            while left > 0:
                frames.append(frame := receive(DONT_WAIT))
                left -= 1 + len(frame) // 512  # Or a flood of output would keep answers waiting in the datagram socket.
        # Receiving lets go of the GIL. Between frames, an actor would wake, run one call and sleep again each time.
        for frame in frames:
            self.handle(frame)
        return left > 0

    def _read_fd_socket(self) -> None:
        while received := bulk.receive(self._fd_socket):
            self.handle(*received[1:])
            del received
            files.fill_reserve()

    def _restore_files(self) -> None:
        """The daemon makes its folder anew if a site's cleaner has removed it."""
        folder, name = self._folder, self._name
        if all(map(os.path.exists, transport.socket_files(folder, name)[::2])) or not system.make_private(folder):
            return
        if fd_socket := transport.restore_inbox(folder, name, self._inbox):
            self._read_fd_socket()
            self._io.epoll.unregister(self._fd_socket.fileno())
            self._fd_socket.close()
            self._fd_socket = fd_socket
            self._io.epoll.register(fd_socket.fileno(), select.EPOLLIN)
        self._io.notify()  # Binding may have taken the inbox's signal.

    def _serve(self) -> None:
        # The usual reason to wake, when a waiter that shares a core was too slow to fall asleep.
        only_datagrams = False
        while not self._closed:
            with self.dispatch_lock:
                while self._posted:
                    guarded(self._posted.popleft())
                self._was_awaited = False
                is_empty = self._read_datagrams()
                self._choose_role()
                if not only_datagrams:
                    is_empty &= self._read_inbox()
                    guarded(self._read_fd_socket)
                wait = self._timers.run_due()
                self._next_timer = self._timers.heap[:1]
            events = self._io.epoll.poll(min(wait, _LOOK_EVERY) if self._stands_back else wait, 8) if is_empty else None
            only_datagrams = events == [(self.shared[0], select.EPOLLIN)]

    def _choose_role(self) -> None:
        if self._was_awaited and self._stands_back:
            self._stays_until = time.monotonic() + _STAY
        is_needless = self._waiter_has_read and not self._was_awaited and time.monotonic() > self._stays_until
        self._waiter_has_read = False
        if is_needless != self._stands_back:
            with self._sharing:
                self._stands_back = is_needless
                for fd in self.shared:
                    self._io.epoll.unregister(fd) if is_needless else self._io.epoll.register(fd, _EXCLUSIVE)

    def close(self) -> bool:
        """Stop reading, and say whether that worked: a handler may be stuck on a full terminal."""
        self._closed = True
        self._io.notify()
        self.thread.join(2)
        if self.thread.is_alive() or not self.dispatch_lock.acquire(timeout=2):
            return False
        for part in (self._inbox, self._datagrams, self._fd_socket, self.shortcut_socket):
            part.close()
        self.dispatch_lock.release()
        return True
