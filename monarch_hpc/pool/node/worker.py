"""The actor that runs tasks, one after another, on the main thread of a proc of its own."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import time
from typing import Any

from monarch_hpc.actor import Actor, endpoint
from monarch_hpc.extension import encoding, system
from monarch_hpc.extension.encoding import ATOMS
from monarch_hpc.pool.messages import FAILURES_IN_A_ROW, LARGE, Kind, Order, WorkerShape
from monarch_hpc.pool.node import environment
from monarch_hpc.pool.node.command import CommandRunner
from monarch_hpc.pool.node.slate import Slate
from monarch_hpc.pool.node.unpacking import TaskUnpacker

_MOST_BYTES = 1 << 20  # A batch ends with so much of results.
_SIGNAL_LAG = 0.5  # SLURM may signal a command before its worker.


class PoolWorker(Actor):
    @endpoint(instrument=False)
    def start(
        self, slate: tuple[str, ...], agent_pid: int, shape: WorkerShape, cwd: bytes, is_for_script: bool
    ) -> None:
        self._slate, self._unpacker, self._pid = Slate(slate), TaskUnpacker(agent_pid), os.getpid()
        self._audience = encoding.CONTROLLER if is_for_script else encoding.ANYONE
        self._launcher: CommandRunner | None = None
        self._buffers: list[pickle.PickleBuffer] = []
        self._was_warned = False
        with contextlib.suppress(OSError):  # The proc has said so as it started.
            os.chdir(cwd)
        environment.confine(shape)
        self._is_in_job = callable(signal.getsignal(signal.SIGTERM))
        if self._is_in_job:
            signal.signal(signal.SIGTERM, self._on_warning)
            signal.siginterrupt(signal.SIGTERM, False)

    def _on_warning(self, *_: object) -> None:
        self._was_warned = True

    @endpoint(instrument=False)
    def become_rank(self, *place: Any) -> None:
        environment.become_rank(*place)

    @endpoint(instrument=False)
    def run(self, request: bytes, *blobs: bytes) -> Any:
        """Run a batch, or as much of it as fits in its time and is not recalled.

        The reply has the outcomes, the seconds, whether SLURM has signalled the last, and whether the worker is spent.
        """
        batch, budget, (seconds, mem, is_command), self._unpacker.blobs, own, orders = pickle.loads(request)
        self._unpacker.own = dict(zip(own, blobs, strict=True))
        slate, outcomes, size, failures, is_limited = self._slate, [], 0, 0, seconds or mem
        run_one, self._was_warned = self._run_command if is_command else self._call, False
        slate.begin_batch(self._pid, batch, len(orders), seconds, mem, is_command)
        began = time.monotonic()
        for index, order in enumerate(orders, 1):
            if is_limited:
                slate.note_task(index - 1, True)
            outcomes.append(outcome := run_one(order))
            if is_limited:
                slate.note_task(index - 1, False)
            if index == len(orders):
                break
            kind = type(outcome)
            failures = failures + 1 if kind is tuple and outcome[0] != Kind.VALUE else 0
            size += len(outcome[1]) if kind is tuple else len(outcome) if kind is bytes or kind is str else 0
            is_over = size > _MOST_BYTES or failures == FAILURES_IN_A_ROW or time.monotonic() - began > budget
            if (
                is_over
                or self._buffers
                or self._was_warned
                or (is_limited and slate.verdict())
                or not slate.take_tokens(1)
            ):
                slate.take_tokens()
                break
            slate.log(outcome)
        is_spent = bool(is_limited and slate.verdict())
        reply = pickle.dumps((outcomes, time.monotonic() - began, self._was_warned, is_spent), 5)
        buffers, self._buffers, self._unpacker.own = self._buffers, [], {}
        return (reply, buffers) if buffers else reply

    def _call(self, order: Order) -> Any:
        try:
            value = self._unpacker.call(order)
            if os.getpid() != self._pid:  # The task has forked, and this is the child.
                os._exit(0)
            if type(value) in ATOMS:
                return value
            packer = _ResultPickler(self._audience, True)
            data = packer.dumps(value, lambda: {"The result": value})
            self._buffers = packer.buffers
            return 0, data  # `Kind.VALUE`, which is slow to pickle.
        except SystemExit as leaving:
            if os.getpid() != self._pid:
                os._exit(leaving.code if isinstance(leaving.code, int) else int(bool(leaving.code)))
            return Kind.EXIT, f"called sys.exit({'' if leaving.code is None else repr(leaving.code)})"
        except BaseException as error:
            return self._raised(error)

    def _raised(self, error: BaseException) -> tuple[Any, ...]:
        frames = error.__traceback__
        while frames and frames.tb_next and system.frames.is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        data, text = b"", encoding.format_exception(error.with_traceback(frames))
        with contextlib.suppress(Exception):
            data = encoding.Pickler(self._audience).dumps(error)
        return Kind.ERROR, data, encoding.summary(error), text

    def _run_command(self, order: Order) -> tuple[Any, ...]:
        """The outcome of a command that has failed holds how it has ended too."""
        self._launcher = self._launcher or CommandRunner()
        words = order[1] if isinstance(order[1], list) else list(self._unpacker.value(order[1])[1])
        ended = self._launcher.run(words)
        if not ended[0]:
            return 0, pickle.dumps(ended, 5)
        if self._is_in_job and ended[0] in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(_SIGNAL_LAG)
        verdict = self._slate.verdict()
        return Kind.EXIT, verdict[2] if verdict else system.describe_exit(ended[0]), ended


class _ResultPickler(encoding.Pickler):
    least_buffer = LARGE
