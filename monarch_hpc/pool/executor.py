"""`Pool`, and the executors that its `options` returns."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import TYPE_CHECKING, Any, TypeVar

from monarch_hpc.errors import UsageError
from monarch_hpc.extension import process, system
from monarch_hpc.extension.dealing import Bar, Pace
from monarch_hpc.launch.store import SLURM, status
from monarch_hpc.pool import mapping
from monarch_hpc.pool.manager.held import HeldHosts
from monarch_hpc.pool.manager.hosts import Setup
from monarch_hpc.pool.manager.manager import Manager, PoolStatus
from monarch_hpc.pool.messages import LARGE
from monarch_hpc.pool.options import TaskOptions, seconds_in
from monarch_hpc.pool.packing import TaskPacker
from monarch_hpc.pool.task import Task, TaskFuture

if TYPE_CHECKING:
    from monarch_hpc.pool.results.keeper import KeptResults

R = TypeVar("R")
_MOST_PACES = 4096
_CHANGEABLE = (list, set, dict, deque, MappingView)  # The script may refill these before `map` has read them.


def _kind_of(function: Any) -> object:
    """Return what the functions that take alike have in common: many closures and partials have one code."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or (type(function), getattr(function, "__qualname__", ""))


def _pack(task: Task, packer: TaskPacker) -> None:
    function, args, kwargs = task.call
    task.function, held = packer.function(function)
    if held:
        raise TypeError("A future must be an argument of submit, and not a part of the function.")
    task.arguments, task.awaited = packer.arguments(args, kwargs)


class _PoolState:
    """What a pool and its executors share. The pool ends when the last of them is dropped, or with the script."""

    def __init__(self, manager: Manager, results: KeptResults | None) -> None:
        self.manager, self.results = manager, results
        self.lock = manager.lock
        self.is_shut_down = False
        self.paces: dict[object, Pace] = {}
        weakref.finalize(self, manager.loop.soon, manager.close).atexit = False


class PoolExecutor(Executor):
    """Submits tasks that all ask for the same. `Pool.options` returns one."""

    def __init__(self, shared: _PoolState, options: TaskOptions) -> None:
        self._shared, self._options, self._is_shut_down = shared, options, False

    def options(self, **options: Any) -> PoolExecutor:
        """Return an executor of the same pool, whose tasks ask for this as well.

        Args:
            cpus: The cores of each rank; by default 1.
            gpus: Its GPUs, or a share of one, such as 0.25.
            mem: Its limit of memory, such as "32G". A number is in MiB.
            time: The limit of its time, such as "30m". A number is in seconds.
            ranks: Run the function in so many processes at once, and return the list of their results.
            retries: How often a task that fails runs again.
            signal: Send a task this signal when its host's job is about to end, and then run it again.
        """
        return PoolExecutor(self._shared, self._options.changed(**options))

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        """Run `fn(*args, **kwargs)` on a worker. Futures among the arguments are replaced by their results."""
        return self._submit(fn, args, kwargs).future

    def _submit(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: Task | None = None) -> Task:
        """`like` is an earlier task of the same `map`, whose snapshot of the function serves this one too."""
        shared, options = self._shared, self._options
        manager = shared.manager
        task = Task(options, like.pace if like else self._pace(fn), (fn, args, kwargs))
        task.future.manager = manager
        try:
            if like:
                task.function = like.function
                task.arguments, task.awaited = manager.packer.arguments(args, kwargs)
            else:
                _pack(task, manager.packer)
            if task.size >= LARGE:  # A batch would save it nothing, and might have to be sent again.
                task.pace = Pace()
            if shared.results:
                task.key = shared.results.key(task)
        except Exception as refusal:
            task.refusal = refusal
        with shared.lock:
            self._check_open()
            manager.submit(task)
        return task

    def _check_open(self) -> None:
        if self._shared.is_shut_down or self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if error := self._shared.manager.ledger.error:
            raise error.with_traceback(None)

    def _pace(self, function: Any) -> Pace:
        paces, kind = self._shared.paces, getattr(function, "__code__", None) or _kind_of(function)
        if self._options.signal:  # Its worker's signal must not hit another task.
            return Pace()
        if kind not in paces and len(paces) >= _MOST_PACES:
            paces.clear()
        return paces.get(kind) or paces.setdefault(kind, Pace())

    def _tasks(self, fn: Any, rows: Iterator[tuple[Any, ...]]) -> Iterator[Task]:
        like = None
        for row in rows:
            yield (task := self._submit(fn, row, {}, like))
            if not (like or task.refusal or self._options.signal):
                like = Task(task.options, self._pace(fn), (fn, (), {}))
                like.function = task.function

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
        progress: bool | None = None,
    ) -> Iterator[R]:
        """Call `fn` with one item of each iterable, and yield the results. Items are read a little ahead of the work.

        A task's exception is raised in its place, and cancels the tasks that have not begun.

        Args:
            timeout: The seconds from now within which all results must have come.
            chunksize: Has no effect, since tasks are batched by the time that they take.
            buffersize: The most items that are read ahead of the results that you have taken.
            ordered: Yield in the order of the items, rather than as results come.
            progress: Show a progress bar. By default, on a terminal or in a notebook.
        """
        if buffersize is not None and buffersize < 1:
            raise ValueError(f"buffersize is None or at least 1, not {buffersize}.")
        total = min((len(items) for items in iterables if isinstance(items, Sized)), default=None)
        bar = Bar(getattr(fn, "__name__", "map"), total, progress)
        self._check_open()
        sources = [list(items) if isinstance(items, _CHANGEABLE) else items for items in iterables]
        tasks = self._tasks(fn, zip(*sources, strict=False))
        sweep = mapping.Sweep(self._shared.manager, tasks, bar, ordered, buffersize)
        while sweep.read() and total is not None:
            pass
        with (manager := self._shared.manager).lock:
            manager.sweeps = {one: kept for one, kept in manager.sweeps.items() if one.has_items}
            if sweep.has_items and not buffersize:
                manager.sweeps[sweep] = self._options, total is not None
        return mapping.results(sweep, None if timeout is None else time.monotonic() + timeout)

    def status(self) -> PoolStatus:
        """Return the numbers of the whole pool's tasks and hosts, and why the next task waits."""
        return self._shared.manager.status()

    def width(self) -> int:
        """Return how many of these tasks could run at once, with all the hosts that the pool may get."""
        manager, width = self._shared.manager, Future[int]()
        manager.loop.soon(functools.partial(manager.measure, self._options.needs, width))
        while not concurrent.futures.wait([width], 0.1).done:
            if manager.over.is_set():
                return 0
        return width.result()

    def kill(self, future: Future[Any]) -> None:
        """Cancel a task. If it runs, kill it: its future then raises `TaskCrashed`, and it is not retried."""
        if isinstance(future, TaskFuture) and not future.cancel():
            self._shared.manager.loop.soon(functools.partial(self._shared.manager.kill, future))

    @property
    def is_broken(self) -> bool:
        """Whether the pool has failed or ended, and so takes no more tasks."""
        return self._shared.manager.ledger.error is not None

    def _unfinished(self, is_mine: Callable[[TaskOptions], bool]) -> list[Future[Any]]:
        return [task.future for task in self._shared.manager.unfinished() if is_mine(task.options)]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. The rest of the pool goes on."""

        def is_mine(options: TaskOptions) -> bool:
            return options is self._options or self._options in options.parents

        if not cancel_futures:
            _finish_sweeps(self._shared.manager, is_mine)
        self._is_shut_down, futures = True, self._unfinished(is_mine)
        for future in futures if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait(futures)


class Pool(PoolExecutor):
    """Runs functions on the hosts of a job, or on jobs that it submits as it needs them.

    Args:
        max_workers: The most tasks at once. By default, as many as the hosts have room for.
        scheduler: "slurm" to submit jobs, or "local" for this machine. The default is the hosts of `job.connect()`.
        server: The handle of a server, whose hosts to use. With "slurm", the pool adds jobs to those.
        cfg: The keys of `-cfg`, for each job. A job has one host.
        name: Begins the name of each job.
        min_hosts: The jobs that the pool keeps even when it is idle.
        max_hosts: The most jobs that it has at once, queued ones included. The default is 1.
        idle_timeout: How long a host stays without a task.
        results: A folder that keeps each result, so that another run does only what is missing.
        rerun: Run all tasks, even those whose results are there.
        initializer: Runs in each worker before its first task, with `initargs`.
        max_tasks_per_child: Replace each worker after so many tasks.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        scheduler: str | None = None,
        server: str | int | None = None,
        cfg: Mapping[str, Any] | None = None,
        name: str = "pool",
        min_hosts: int = 0,
        max_hosts: int | None = None,
        idle_timeout: float | str = 60,
        results: str | os.PathLike[str] | None = None,
        rerun: bool = False,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
        max_tasks_per_child: int | None = None,
    ) -> None:
        counts = {"max_workers": max_workers, "max_hosts": max_hosts, "max_tasks_per_child": max_tasks_per_child}
        for word, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise UsageError(f"{word} must be a whole number greater than 0, not {count!r}.")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}.")
        kept = None
        if results is not None:
            from monarch_hpc.pool.results.keeper import KeptResults

            kept = KeptResults(results, rerun, (initializer, tuple(initargs)) if initializer else None)

        def setup(packer: TaskPacker) -> Setup:
            first = Task(TaskOptions(), Pace(), (initializer, tuple(initargs), {})) if initializer else None
            if first:
                _pack(first, packer)
            return Setup(os.getcwdb(), first, max_tasks_per_child or math.inf)

        manager = Manager(max_workers, setup, kept)
        self._supply(manager, scheduler, server, dict(cfg or {}), name, min_hosts, max_hosts, seconds_in(idle_timeout))
        super().__init__(_PoolState(manager, kept), TaskOptions())
        process.start()
        manager.thread.start()
        process.before_exit(functools.partial(_at_exit, os.getpid(), weakref.ref(manager)))

    def _supply(
        self,
        manager: Manager,
        scheduler: str | None,
        server: str | int | None,
        cfg: dict[str, Any],
        name: str,
        least: int,
        most: int | None,
        idle_seconds: float,
    ) -> None:
        grows = scheduler is not None and status.scheduler_named(scheduler) == SLURM
        if not grows and (cfg or least or most):
            raise UsageError('cfg, min_hosts and max_hosts are for jobs that the pool submits. Add scheduler="slurm".')
        if server is not None or not grows:
            manager.supplies.append(HeldHosts(manager, server, is_here=scheduler is not None and server is None))
        if grows:
            from monarch_hpc.pool.manager.growing import GrowingHosts
            from monarch_hpc.pool.policy.growth import Limits

            if not (isinstance(least, int) and 0 <= least <= (most or least)):
                raise UsageError(f"min_hosts must be a whole number from 0 to max_hosts, not {least!r}.")
            manager.supplies.append(GrowingHosts(manager, name, cfg, Limits(least, most or least or 1, idle_seconds)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers and the jobs once all tasks have ended.

        Args:
            wait: Return only then. Ctrl-C during the wait kills the tasks.
            cancel_futures: Cancel the tasks that have not begun.
        """
        shared, manager = self._shared, self._shared.manager
        try:
            if not cancel_futures:
                _finish_sweeps(manager, bool)
            with shared.lock:
                shared.is_shut_down = True
            for future in self._unfinished(bool) if cancel_futures else ():
                future.cancel()
            manager.loop.soon(manager.close)
            if wait:
                _join(manager)
        except BaseException:
            self.terminate()
            raise

    def terminate(self) -> None:
        """Cancel the tasks that wait, kill those that run, and end the workers and the jobs."""
        self._shared.is_shut_down = True
        _terminate(self._shared.manager)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if _is_signalled(error) or (isinstance(error, SystemExit) and error.code in (129, 130, 143)):
            self.terminate()
        else:
            if error:
                _drop_endless_sweeps(self._shared.manager)
            self.shutdown()


def sweep_of_commands(
    pool: Pool, options: TaskOptions, commands: Iterator[tuple[Any, tuple[str, ...]] | None], bar: Bar, is_ordered: bool
) -> mapping.Sweep:
    """Each command comes with the `label` of its future. None says that the next is not there yet."""

    def submit(label: Any, words: tuple[str, ...]) -> Task:
        (task := executor._submit(os.execvp, words, {})).future.label = label
        return task

    executor = PoolExecutor(pool._shared, options)
    tasks = (command and submit(*command) for command in commands)
    return mapping.Sweep(pool._shared.manager, tasks, bar, is_ordered)


def warn_tasks(pool: Pool) -> None:
    """Send all tasks the signal that they have asked for, since the job around the pool is about to end."""
    pool._shared.manager.loop.soon(pool._shared.manager.warn_all)


def _drop_endless_sweeps(manager: Manager) -> None:
    """After an error, read no further where the items may have no end."""
    manager.sweeps = {sweep: kept for sweep, kept in manager.sweeps.items() if kept[1]}


def _finish_sweeps(manager: Manager, is_mine: Callable[[TaskOptions], bool]) -> None:
    """As in the standard library, a `map` runs to its end even if nobody has taken its results."""
    for sweep, (options, has_end) in list(manager.sweeps.items()):
        if is_mine(options) and (has_end or not sweep.has_begun):
            sweep.read_all()


def _join(manager: Manager) -> None:
    if threading.current_thread() is not manager.thread:  # A future's callback may shut the pool down.
        manager.over.wait()
        manager.thread.join()


def _terminate(manager: Manager) -> None:
    for task in manager.unfinished():
        task.future.cancel()
    manager.loop.soon(functools.partial(manager.fail, BrokenExecutor("The pool was terminated.")))
    _join(manager)


def _is_signalled(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) or process.is_terminated()


def _at_exit(pid: int, find_manager: Callable[[], Manager | None]) -> None:
    """As in the standard library, the script's end waits for its tasks, unless a signal has brought it about."""
    if os.getpid() != pid or not (manager := find_manager()):
        return
    if isinstance(error := getattr(sys, "last_value", None), KeyboardInterrupt) and not process.is_interactive():
        system.set_exit_status(130)  # Python forgets that it is to die of SIGINT if any thread imports meanwhile.
    if system.was_abrupt.is_set() or _is_signalled(error):
        return _terminate(manager)
    if error:
        _drop_endless_sweeps(manager)
    try:
        _finish_sweeps(manager, bool)
        manager.loop.soon(manager.close)
        _join(manager)
    except BaseException:
        _terminate(manager)
        raise
