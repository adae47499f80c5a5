"""An engine as the controller has it: the queue of commands, and the blocks that hold some back."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from monarch_hpc.extension.futures import Future, finished, wait
from monarch_hpc.extension.system import RLock
from monarch_hpc.shape import Shape
from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor.base import flags
from monarch_hpc.tensor.base.active import active, setting
from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.commands import Call, Command, Effect, MeshStreamId, Ref, layout_of
from monarch_hpc.tensor.engine.shards import MeshStream, Shard, mesh_stream_of, new_number
from monarch_hpc.tensor.worker import shared

BATCH = 256
_ref_of = operator.attrgetter("ref")
_OP, _READS, _FLAGS = kinds.OP, Effect.READS, Effect.FLAGS


class Backend:
    """What consumes commands. By itself it is that of a mock mesh: it runs nothing, and fetches give zeros."""

    has_workers = False

    def __init__(self) -> None:
        self.queue: deque[Command] = deque(maxlen=0)  # Where commands wait to be sent. This one keeps none.

    def send(self, commands: list[Command], first: int) -> None:
        """`first` is the count of all earlier commands. After Ctrl-C, some of these may come a second time."""

    def send_soon(self, flush: Callable[[], None], is_busy: bool) -> None:
        """Call `flush` shortly. Finalizers call this, so it takes no lock."""

    def pace(self, weight: int) -> None:
        """Count work that was sent, and wait if too much is unfinished."""

    def ask(self, command: Command, guess: Callable[[], Any]) -> Future[list[Any]]:
        """Run a FETCH, and give the answers of the ranks that run it. With no workers, `guess` makes them."""
        return finished([guess() for _ in kinds.ranks_of(command[7].ranks or ((), (), (), 0))])

    def value_of(self, ref: Ref) -> torch.Tensor | None:
        """With no workers, return a shard's value if that is known all the same."""
        return None

    def catch_up(self, mesh_stream: MeshStreamId) -> Future[Any]:
        """Finish when all streams on the mesh stream's ranks have run what was sent."""
        return finished(None)

    def close(self) -> None:
        """Wait for the work, and stop the workers."""


class Block:
    """Commands that are held back. Frees join them, for they must not overtake the ops that they follow."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.commands: deque[Command] = deque()
        self.made: WeakSet[Shard] = WeakSet()
        self.is_whole = True  # It still holds all its commands.
        self.kept: list[Any] = []  # What its commands need to stay alive.
        self.flags = flags.current()  # The workers have these before and after each of its commands.
        # Where its commands may use the generators, the latest last.
        self.draws: dict[tuple[MeshStream, Effect], None] = {}

    def join(self, engine: Engine) -> None:
        if self.engine is None:
            engine.send_flags(active.stream, self.flags)
            self.engine = engine
            engine.block_lock.acquire()
            engine.sink = self.commands
        elif self.engine is not engine:
            raise ValueError("A coalescing or compiled block works on one tensor engine. Give each its own block.")

    def add(self, command: Command, mesh_stream: MeshStream, inputs: Sequence[Shard], outputs: Sequence[Shard]) -> None:
        self.commands.append(command)
        self.made.update(outputs)

    def release(self, keeps: Callable[[Command], bool] = bool) -> None:
        """Queue the commands, or some of them. If Ctrl-C cuts this short, calling it again finishes it.

        A remote function for which the script must wait does this before the end of the block.
        """
        self.is_whole = False
        if engine := self.engine:
            engine.send_flags(active.stream, self.flags)  # Another thread may have sent its own.
            for _ in range(2):  # A finalizer may add a free at any moment.
                engine.queue.extend(filter(keeps, _draining(self.commands)))
                if engine.sink is self.commands:
                    engine.sink = engine.queue
            with contextlib.suppress(RuntimeError):  # It is not held.
                engine.block_lock.release()
            self.engine = None
        self.made.clear()

    def send(self) -> None:
        if engine := self.engine:
            engine.room -= len(self.commands)
            self.release()
            engine.finish(engine.everywhere(active.stream)) if engine.is_here else engine.send()

    def discard(self, site: int) -> None:
        """Drop what the block has made, and queue only its frees and the ends of its borrows."""
        for shard in list(self.made) if any(command[2] for command in self.commands.copy()) else ():
            shard.disown(site)
        self.release(lambda command: not command[2])


def _draining(commands: deque[Command]) -> Iterator[Command]:
    """No Python runs while a list or a deque takes these, so Ctrl-C cannot come in between."""
    return itertools.islice(iter(commands.popleft, None), len(commands))


class Engine:
    """One per set of workers. All its meshes have it as `client`."""

    def __init__(self, shape: Shape, backend: Backend) -> None:
        self.shape, self.backend, self.has_workers = shape, backend, backend.has_workers
        self.meshes: dict[Any, Any] = {}
        self.trials: dict[Any, Any] = {}  # What cached remote functions have returned.
        self.attention_kernels: dict[Any, Any] = {}  # What the workers' GPUs have chosen.
        self.storages: WeakValueDictionary[Any, Any] = WeakValueDictionary()  # What `untyped_storage()` has given.
        self.queue = backend.queue
        self.sink = self.queue  # Where frees go.
        self.block_lock = RLock()
        self.on_exit: list[Callable[[], Any]] = []
        self.is_over = False
        self.room = BATCH  # How much more may be queued before the issuer sends it.
        self.is_here = False  # Whether its ranks are threads of this process.
        self.generators: Any = None  # Those of the ranks, if they are other processes.
        self.mirrors: Any = {}
        self.default_dtype = flags.DEFAULTS[0]  # The workers', as are the flags.
        self._flags: flags.Flags | None = None
        self._outgoing: tuple[int, list[Command]] = (0, [])  # How many commands have been sent, and those being sent.
        self._flush_lock = RLock()
        self._armed = False

    def issue(
        self,
        kind: int,
        mesh_stream: MeshStream,
        site: int,
        inputs: Sequence[Shard],
        outputs: Sequence[Shard],
        mutated: Sequence[Shard],
        detail: Any,
        effect: Effect = _READS,
    ) -> None:
        """Queue a command, or give it to the active block. Every op comes through here."""
        # The garbage collector soon stops visiting tuples of numbers, which counts when thousands are held.
        reads, makes = tuple(map(_ref_of, inputs)), tuple(map(_ref_of, outputs))
        writes = tuple(map(_ref_of, mutated)) if mutated else ()
        if self.mirrors and effect and kind != kinds.REPLAY:  # A replay knows better which tensors it uses.
            self.mirrors.before(inputs, inputs if kind == kinds.LEND else mutated)
        if block := active.block:
            block.join(self)
        undo = self._prepare(mesh_stream, effect) if effect > _READS else None
        command = (kind, mesh_stream.id, new_number(), site, reads, makes, writes, detail)
        for shard in mutated:
            shard.aliases.constant = None
            for copy in shard.aliases.copies:
                copy.no_read = copy.no_read or copy.no_write
        if block:
            block.add(command, mesh_stream, inputs, outputs)
            if undo:
                self.between_streams(self.everywhere(mesh_stream.stream), shared.apply_flags, undo)
        else:
            self.queue.append(command)
            self.room -= 1
            if self.room <= 0:
                self.send()
            elif not self._armed:
                self._arm()
        if self.mirrors and kind != kinds.LEND:
            self.mirrors.after(mutated)
        if self.is_here and effect > _READS and kind != kinds.LEND:
            self._keep_step(mesh_stream, effect, block)

    def issue_simple(
        self, mesh_stream: MeshStream, site: int, reads: list[Ref], output: Shard, detail: Any, effect: Effect
    ) -> bool:
        """Do what `issue` would for an op with one output that mutates nothing, and say whether it was that easy."""
        if active.block or self.mirrors:
            return False
        if effect > _READS and (effect > _FLAGS or flags.current() != self._flags or self.default_dtype is None):
            return False
        self.queue.append((_OP, mesh_stream.id, new_number(), site, tuple(reads), (output.ref,), (), detail))
        self.room -= 1
        if self.room <= 0:
            self.send()
        elif not self._armed:
            self._arm()
        return True

    def _keep_step(self, mesh_stream: MeshStream, effect: Effect, block: Block | None) -> None:
        """Finish a command that uses this process's flags or generator, unless a block can safely hold it."""
        if block and (effect > Effect.FLAGS or flags.current() != block.flags):
            block.release()
        if not (block and block.engine):
            self.finish(mesh_stream)

    def finish(self, mesh_stream: MeshStream) -> None:
        """Wait for ranks that are threads of this process, since they use its own flags and generator."""
        self.send()
        wait(self.backend.catch_up(mesh_stream.id))

    def _prepare(self, mesh_stream: MeshStream, effect: Effect) -> Any:
        """Bring up to date the state that a command needs. In a block, return the flags to set after it."""
        if effect < Effect.FLAGS or not self.generators:
            return None
        if effect > Effect.FLAGS:
            self.generators.before(mesh_stream, effect)
        now, block, stream = flags.current(), active.block, mesh_stream.stream
        if not block:
            self.default_dtype = now[0]
            if now != self._flags:
                self.send_flags(stream, now)
        elif now != block.flags:
            self.between_streams(self.everywhere(stream), shared.apply_flags, flags.changes(block.flags, now))
            return flags.changes(now, block.flags)
        return None

    def everywhere(self, stream: Any) -> MeshStream:
        return mesh_stream_of(self.meshes[layout_of(self.shape)], stream)

    def send_flags(self, stream: Any, now: flags.Flags) -> None:
        if self.generators and now != self._flags:
            before = self._flags
            for engine in [self, *engines.running]:  # Others may have the same procs, and this one may get a Ctrl-C.
                if engine is self or engine._flags not in (None, now):
                    engine._flags = engine.default_dtype = None
            with setting("block", None):
                change = shared.apply_flags if before else shared.start_flags
                self.between_streams(self.everywhere(stream), change, flags.changes(before or flags.DEFAULTS, now))
            self._flags, self.default_dtype = now, now[0]

    def recheck_flags(self) -> None:
        """Have the next op compare all flags. Pointwise ops check only the default dtype, unless that is unknown."""
        if self._flags:
            self.default_dtype = None

    def between_streams(self, mesh_stream: MeshStream, function: Callable[..., Any], *args: Any) -> None:
        """Run a function on some ranks, after all that has been issued to any of their streams, and before the rest."""
        command = (kinds.SET, mesh_stream.id, new_number(), 0, (), (), (), (function, args))
        if block := active.block:
            block.join(self)
        (block.commands if block else self.queue).append(command)

    def post(self, command: Command) -> None:
        """Queue a command from a finalizer."""
        if not self.is_over:
            self.sink.append(command)
            if not self._armed:
                self._arm()

    def forget(self, mesh_stream: MeshStream, number: int) -> None:
        self.post((kinds.FORGET, mesh_stream.id, 0, 0, (), (), (), number))

    def _arm(self, is_busy: bool = False) -> None:
        try:
            self._armed = True
            self.backend.send_soon(functools.partial(self._flush_if_idle, self._outgoing[0]), is_busy)
        except KeyboardInterrupt:
            self._armed = False
            raise

    def _flush_if_idle(self, sent: int) -> None:
        """A busy script sends its own batches, and would only be slowed."""
        self._armed = False
        if sent == self._outgoing[0]:
            self.flush()
        elif self.queue:
            self._arm(is_busy=True)

    def flush(self) -> None:
        with self._flush_lock:
            first, batch = self._outgoing
            batch.extend(_draining(self.queue))
            if batch and not self.is_over:
                self.backend.send(list(batch), first)
            self._outgoing = (first + len(batch), [])

    def send(self) -> None:
        """Flush, and wait if the workers are far behind."""
        self.check()
        self.flush()
        weight, self.room = BATCH - self.room, BATCH
        self.backend.pace(weight)

    def check(self) -> None:
        if self.is_over:
            self.queue.clear()
            raise RuntimeError(self._why_over)

    def ask(
        self, mesh_stream: MeshStream, site: int, inputs: Sequence[Shard], call: Call, guess: Callable[[], Any]
    ) -> Future[list[Any]]:
        if active.block:
            raise NotImplementedError(
                "A fetch or item() cannot be inside a coalescing or compiled block, which has not been sent yet. Read "
                "the value after it. If an optimizer is reading its step count, give it fused=True."
            )
        if self.mirrors:
            self.mirrors.before(inputs, inputs if call.effect > _READS else ())
        self._prepare(mesh_stream, call.effect)
        self.room -= 8 + len(call.payload) // 256
        self.send()
        command = (kinds.FETCH, mesh_stream.id, new_number(), site, list(map(_ref_of, inputs)), (), (), call)
        answer = self.backend.ask(command, guess)
        if self.is_here and call.effect > _READS:
            answer.exception()
        return answer

    def shutdown(self) -> None:
        """Wait for the issued work, stop the engine, and raise the first failure that no fetch has reported."""
        if self.is_over:
            return
        with contextlib.ExitStack() as steps:
            for step in self.on_exit:
                steps.callback(step)
            after_close = steps.enter_context(contextlib.ExitStack())
            steps.callback(self.backend.close)
            steps.callback(self.abandon)
            if self.generators:
                after_close.callback(self.generators.fetch())
            self.flush()

    def abandon(
        self, why: str = "This tensor engine has exited. Start another with spawn_tensor_engine(procs)."
    ) -> None:
        self._why_over, self.is_over, self.room = why, True, 0


class Engines:
    """Those of this process that have workers."""

    def __init__(self) -> None:
        self.running: set[Engine] = set()
        self.shared: dict[str, Engine] = {}  # By group of procs, the one that `procs.activate()` uses.


engines = Engines()


def _flushing_denormals(setter: Any) -> Any:
    def set_flush_denormal(mode: bool) -> bool:
        for engine in list(engines.running):
            engine.recheck_flags()
        return setter(mode)

    return set_flush_denormal


CHANGES = Changes(while_running=[wrapping(torch, "set_flush_denormal", _flushing_denormals)])
