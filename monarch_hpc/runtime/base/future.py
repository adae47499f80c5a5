"""Futures that work from any thread and any event loop."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
import time
import warnings
from _thread import allocate_lock, get_ident
from collections.abc import Callable, Coroutine, Generator, Iterable
from types import CodeType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from monarch_hpc.errors import CallTimeout, DeadlockError

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
U = TypeVar("U")
P = ParamSpec("P")


class _Waits:
    """What the threads of this process wait for."""

    def __init__(self) -> None:
        self.blocked: dict[int, Future[Any]] = {}  # By thread, if it has no timeout.
        self.runtime_locks: list[Any] = []  # While a thread holds one of these, no answer can come.


waits = _Waits()


def is_in_runtime() -> bool:
    return any(lock._is_owned() for lock in waits.runtime_locks)


class Future(Generic[T]):
    """The outcome of work that has begun. Read it as often as you like, with `get()` or `await`.

    Whoever finishes a future leaves a function that loads the outcome. The first reader runs it, so that unpickling
    never holds up the thread that receives messages.
    """

    __slots__ = ("__weakref__", "_callbacks", "_loaders", "_outcomes")
    _is_receipt = False  # It is a channel's next message, which nobody owes.

    def __init__(self) -> None:
        # Of racing threads, the first to append wins. That needs no lock, which Ctrl-C could leave held.
        self._loaders: list[Callable[[], T]] = []
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._callbacks: list[Callable[[], Any]] = []

    def get(self, timeout: float | None = None) -> T:
        """Wait for the outcome, and return or raise it. A timeout raises `TimeoutError`, and the work goes on."""
        if (aio := sys.modules.get("asyncio.events")) and aio._get_running_loop() and not _is_in_a_cell():
            warnings.warn("get() blocks the active event loop. Use `await` here.", UserWarning, stacklevel=2)
        return self._result(timeout)

    result = get

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the outcome, and return its exception, if any."""
        self._wait(timeout)
        return self._outcome()[1]

    def done(self) -> bool:
        return bool(self._loaders)

    def cancel(self, *, interrupt: bool = False) -> bool:
        """Cancel a call: drop it if it is queued, and cancel it if it is running and async.

        With `interrupt`, a running sync endpoint gets a `KeyboardInterrupt` at its next line. The actor lives on, and
        the future raises `CallCancelled`. Returns False if the work is over, or is no call.
        """
        return False

    def as_asyncio(self) -> asyncio.Future[T]:
        """Return an `asyncio` future of the running loop with the same outcome."""
        import asyncio

        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())

    def __await__(self) -> Generator[Any, None, T]:
        if not self._loaders:
            loop = sys.modules["asyncio"].get_running_loop()
            waiter = loop.create_future()
            wake = functools.partial(_wake, loop, waiter)
            waiter.stands_for = self
            if "ipykernel" in sys.modules:
                _keep_awake(loop, waiter)
            self._when_done(wake)
            try:
                yield from waiter
            except BaseException:
                self._abandon(wake)
                raise
        return self._value()

    def __reduce__(self) -> Any:
        raise TypeError("A Future cannot be sent. Send its result, or a Port for the result.")

    def _result(self, timeout: float | None = None) -> T:
        if not self._loaders:
            self._wait(timeout)
        return self._value()

    def _wait(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"A timeout is a number of seconds from 0 up, not {timeout}.")
        thread, blocked = get_ident(), waits.blocked
        try:
            if timeout is None:
                blocked[thread] = self
            if not (self._loaders or self._block(timeout)):
                raise CallTimeout(functools.partial(self._timed_out, timeout))
        except KeyboardInterrupt as error:
            error.args = error.args or (f"Interrupted while waiting for {self._describe()}",)
            raise
        finally:
            blocked.pop(thread, None)

    def _block(self, timeout: float | None) -> bool:
        """Wait, and say whether this finished in time."""
        if is_in_runtime():
            raise DeadlockError(
                "A signal handler or finalizer has interrupted the runtime, so it cannot wait for a future. "
                "Set a flag there, and wait in your main loop or on another thread."
            )
        gate, in_time = allocate_lock(), False
        gate.acquire()
        try:
            self._when_done(gate.release)
            in_time = gate.acquire(True, -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        finally:
            if not in_time:
                self._abandon(gate.release)
        return in_time

    def _timed_out(self, timeout: float | None) -> str:
        return f"Timed out after {timeout:g} s, waiting for {self._describe()}"

    def _outcome(self) -> tuple[Any, BaseException | None]:
        if not self._outcomes:
            try:
                self._outcomes.append((self._loaders[0](), None))
            except Exception as error:
                self._outcomes.append((None, error))
            self._loaders[0] = _loaded
        return self._outcomes[0]

    def _value(self) -> T:
        value, error = self._outcome()
        if error is not None:
            raise error.with_traceback(None)
        return value

    def _finish(self, load: Callable[[], T]) -> None:
        if not self._loaders:
            self._loaders.append(load)
        if self._callbacks:
            self._run_callbacks()

    def _set(self, value: T) -> None:
        self._finish(lambda: value)

    def _fail(self, error: BaseException) -> None:
        if not self._loaders:
            self._outcomes.append((None, error))
            self._finish(_loaded)

    def _when_done(self, callback: Callable[[], Any]) -> None:
        """Run a quick callback on the thread that finishes this, or now."""
        self._callbacks.append(callback)
        if self._loaders:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()

    # For subclasses.

    def _needs(self) -> list[tuple[str, str, int, int]]:
        """Return the process, mesh, rank and port of each answer without which this cannot finish."""
        return []

    def _is_awaited(self) -> bool:
        return bool(self._callbacks)

    def _abandon(self, callback: Callable[[], Any]) -> None:
        with contextlib.suppress(ValueError):
            self._callbacks.remove(callback)

    def _describe(self) -> str:
        return "a future."


def _is_in_a_cell() -> bool:
    """A notebook's cells run under a loop that is not the user's."""
    return "ipykernel" in sys.modules and threading.current_thread() is threading.main_thread()


def _keep_awake(loop: asyncio.AbstractEventLoop, waiter: asyncio.Future[None]) -> None:
    """Jupyter notices an interrupt of an `await` only when something else wakes its loop."""
    if not waiter.done() and _is_in_a_cell():
        loop.call_later(0.2, _keep_awake, loop, waiter)


def _loaded() -> Any:
    raise AssertionError("The outcome is already loaded.")


def _wake(loop: asyncio.AbstractEventLoop, waiter: asyncio.Future[None]) -> None:
    if getattr(loop, "_thread_id", None) == get_ident():
        return _resolve(waiter)
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class _Converted(Future[U]):
    __slots__ = ("_source",)

    def __init__(self, source: Future[T], convert: Callable[[T], U]) -> None:
        super().__init__()
        self._source = source
        source._when_done(lambda: self._finish(lambda: convert(source._value())))

    def _needs(self) -> list[tuple[str, str, int, int]]:
        return self._source._needs()

    def _describe(self) -> str:
        return self._source._describe()


class Promise(Future[T]):
    """A future that the runtime finishes by hand. `about` says what is awaited."""

    __slots__ = ("_about",)

    def __init__(self, about: str | Callable[[], str] = "a future.") -> None:
        super().__init__()
        self._about = about

    def _describe(self) -> str:
        return self._about if isinstance(self._about, str) else self._about()

    set, fail, finish = Future._set, Future._fail, Future._finish


# What the package does with any future. They are functions, so that the class shows users only their own methods.


def wait(future: Future[T], timeout: float | None = None) -> T:
    """Like `get`, without its warning under an event loop."""
    return future._result(timeout)


def outcome(future: Future[Any]) -> tuple[Any, BaseException | None]:
    """Return the value and the exception of a future that is done."""
    return future._outcome()


def on_done(future: Future[Any], callback: Callable[[], Any]) -> None:
    """Run a quick callback on the thread that finishes a future, or now."""
    future._when_done(callback)


def then(future: Future[T], convert: Callable[[T], U]) -> Future[U]:
    """Return a future of the converted value. Its first reader runs `convert`."""
    return _Converted(future, convert)


def following(source: Future[Any], load: Callable[[], T]) -> Future[T]:
    """Return a future that is done when another is, whatever its outcome. Its first reader runs `load`."""
    future: Future[T] = Promise(source._describe)
    source._when_done(lambda: future._finish(load))
    return future


def loads_outcome(code: CodeType) -> bool:
    """Say whether this is the code in which a future's first reader loads its outcome."""
    return code is Future._outcome.__code__


def finished(value: T) -> Future[T]:
    """Return a future that already has its value."""
    future: Future[T] = Future()
    future._set(value)
    return future


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future._fail(error)
    return future


def gather(futures: Iterable[Future[T]]) -> Future[list[T]]:
    """Return a future of all the values, once all are done."""
    parts = list(futures)
    left = set(range(len(parts)))
    whole: Future[list[T]] = Promise(lambda: next((part._describe() for part in parts if not part.done()), "nothing."))

    def count(index: int) -> None:
        left.discard(index)
        if not left:
            whole._finish(lambda: [part._value() for part in parts])

    for index, part in enumerate(parts):
        part._when_done(functools.partial(count, index))
    count(-1)
    return whole


def flatten(outer: Future[Future[T]]) -> Future[T]:
    """Return a future of the value of the future that another gives. Loading that other must be quick."""
    whole: Future[T] = Promise(lambda: (outer._value() if outer.done() else outer)._describe())

    def follow() -> None:
        inner, error = outer._outcome()
        if error is None:
            inner._when_done(lambda: whole._finish(inner._value))
        else:
            whole._fail(error)

    outer._when_done(follow)
    return whole


def wait_all(futures: Iterable[Future[Any]], timeout: float) -> bool:
    """Wait, whatever the outcomes, and say whether all were done in time."""
    deadline = time.monotonic() + timeout
    try:
        for future in futures:
            future._wait(max(deadline - time.monotonic(), 0))
    except CallTimeout:
        return False
    return True


class Background(Future[T]):
    """A blocking function on a thread of its own, as the actor that made this. A `lazy` one waits to be waited for."""

    __slots__ = ("_about", "_start")

    def __init__(self, about: str, work: Callable[[], T], lazy: bool = False) -> None:
        super().__init__()
        self._about = about
        context = contextvars.copy_context()
        self._start = [threading.Thread(target=context.run, args=(self._run, work), name="monarch-task", daemon=True)]
        if not lazy:
            self._begin()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._set(work())
        except BaseException as error:
            self._fail(error)

    def _begin(self) -> None:
        with contextlib.suppress(IndexError):
            self._start.pop().start()

    def _when_done(self, callback: Callable[[], Any]) -> None:
        super()._when_done(callback)
        self._begin()

    def _describe(self) -> str:
        return self._about


def returns_future(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Future[T]]:
    """Make an `async def` return a `Future`. Its body runs once, when that is first awaited or waited for."""

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Future[T]:
        import asyncio

        return Background(f"{function.__name__}().", lambda: asyncio.run(function(*args, **kwargs)), lazy=True)

    return start
