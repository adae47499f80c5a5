"""joblib's backend "monarch". Further arguments of `parallel_config` are those of `Pool` and of `Pool.options`."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from monarch_hpc.pool.executor import Pool, PoolExecutor
from monarch_hpc.pool.options import NAMES


class _ParallelCall:
    """joblib submits more batches than `n_jobs`, so those beyond wait for their turn, which is a future."""

    def __init__(self, pool: PoolExecutor, n_jobs: int) -> None:
        self._pool, self._free, self._lock = pool, n_jobs, threading.Lock()
        self._turns: deque[Future[None]] = deque()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, batch: Callable[[], Any]) -> Future[Any]:
        with self._lock:
            if turn := None if self._free else Future[None]():
                self._turns.append(turn)
            self._free -= not turn
        self._unfinished.add(future := self._pool.submit(lambda batch, turn: batch(), batch, turn))
        future.add_done_callback(self._pass_turn)
        return future

    def _pass_turn(self, ended: Future[Any]) -> None:
        with self._lock:
            self._unfinished.discard(ended)
            self._free += not self._turns
            turn = self._turns.popleft() if self._turns else None
        if turn:
            turn.set_result(None)

    def abort(self) -> None:
        for future in self._unfinished.copy():
            self._pool.kill(future)


class MonarchBackend(AutoBatchingMixin, ParallelBackendBase):
    """As with loky, the latest pool stays for the next call that asks for the same, until the script ends."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    _latest: ClassVar[list[Any]] = [None, None]  # A pool's arguments, and that pool.
    _lock = threading.Lock()

    def __init__(self, nesting_level: int | None = None, pool: PoolExecutor | None = None, **settings: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._given, self._settings = pool, {key: value for key, value in settings.items() if key not in NAMES}
        self._options = {key: value for key, value in settings.items() if key in NAMES}
        self._calls: weakref.WeakKeyDictionary[Any, _ParallelCall] = weakref.WeakKeyDictionary()  # They may overlap.

    def _executor(self) -> PoolExecutor:
        with self._lock:
            settings, pool = self._latest
            if self._given is None and (settings != self._settings or pool.is_broken):
                self._latest[:] = self._settings, (pool := Pool(**self._settings))
        return (self._given or pool).options(**self._options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """With 1, joblib runs the work in this process. So the whole pool counts as at least 2."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        return max(self._executor().width() + 1 + n_jobs, 2 if n_jobs == -1 else 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        self._calls[parallel] = _ParallelCall(self._executor(), count)
        return count

    def submit(self, func: Callable[[], Any], callback: Any) -> Future[Any]:
        future = self._calls[callback.parallel].submit(func)
        future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for parallel, call in list(self._calls.items()):
            if parallel._aborting:
                call.abort()

    def terminate(self) -> None:
        self.reset_batch_stats()
