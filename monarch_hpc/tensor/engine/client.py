"""The controller's side of an engine: what is active, the books on each shard, and the queue of commands."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from monarch_hpc.extension.futures import Future, wait
from monarch_hpc.extension.system import RLock
from monarch_hpc.shape import Shape, shape_of
from monarch_hpc.tensor.base import call_sites, flags
from monarch_hpc.tensor.commands import (
    CALL,
    FETCH,
    FORGET,
    FREE,
    LEND,
    REPLAY,
    SET,
    Call,
    Command,
    Effect,
    MeshStreamId,
    Ref,
    layout_of,
)
from monarch_hpc.tensor.engine.shape_cache import Meta, OutputMeta

T = TypeVar("T")
BATCH = 256
NO_MESH = (
    "Ops and remote functions with no distributed tensor require an active device mesh. Use `with mesh.activate():`."
)
new_number = itertools.count(1).__next__
_ref_of = operator.attrgetter("ref")
_READS = Effect.READS


class ActiveState(threading.local):
    """What the running thread has activated."""

    mesh: Any = None
    stream: Any = None
    block: Block | None = None
    misuse: str | None = None  # The text of the latest. Python's operators swallow the error.
    stand_in: Callable[[Any], Any] | None = None  # While a propagator runs, this makes a tensor's fake.
    worker: Any = None  # On a worker's stream, its executor.
    loan: Any = None  # While the arguments of an endpoint are pickled, this takes their tensors.


active = ActiveState()


class Backend(Protocol):
    """What consumes commands: workers, or something that stands for them."""

    has_workers: bool
    queue: deque[Command]  # Where commands wait to be sent.

    def send(self, commands: list[Command], first: int) -> None:
        """`first` is the count of all earlier commands. After Ctrl-C, some of these may come a second time."""

    def send_soon(self, flush: Callable[[], None]) -> None:
        """Call `flush` shortly. Finalizers call this, so it takes no lock."""

    def pace(self, weight: int) -> None:
        """Count work that was sent, and wait if too much is unfinished."""

    def ask(self, command: Command, guess: Callable[[], Any]) -> Future[list[Any]]:
        """Run a FETCH, and give the answers of the ranks that run it. With no workers, `guess` makes them."""

    def catch_up(self, mesh_stream: MeshStreamId) -> Future[Any]:
        """Finish when all streams on the mesh stream's ranks have run what was sent."""

    def close(self) -> None: ...


class MeshStream:
    """One stream on one mesh."""

    __slots__ = ("engine", "id", "mesh", "stream")

    def __init__(self, mesh: Any, stream: Any) -> None:
        self.engine: Engine = mesh.client
        self.mesh, self.stream = mesh, stream
        self.id: MeshStreamId = (layout_of(shape_of(mesh)), stream._number, stream.name)


def mesh_stream_of(mesh: Any, stream: Any) -> MeshStream:
    if mesh is None:
        raise TypeError(NO_MESH)
    return mesh._mesh_streams.get(stream) or mesh._mesh_streams.setdefault(stream, MeshStream(mesh, stream))


class Aliases:
    """The shards of one storage on one mesh stream, and what may be done with them."""

    no_read: tuple[str, int] | None = None  # The code of the error, and the site of its cause.
    no_write: tuple[str, int] | None = None
    loans = 0
    is_read_only = False
    lender: Aliases | None = None  # If these are borrowed, the first owner's.
    copies: Any = ()  # The aliases of copies that in local torch would be views of these.
    is_fixed = False  # Whether its size is, as after it was shared with NumPy.
    origin: Any = None  # The `LocalOrigin` of the one that a local tensor's `to()` gave.
    constant: Any = None  # A local copy of a 0-d tensor that is known to be the same on all ranks.

    def __init__(self, mesh_stream: MeshStream, storage: Any) -> None:
        self.mesh_stream, self.storage = mesh_stream, storage
        self.refs: set[Ref] = set()

    def drop(self, site: int) -> None:
        if not self.is_dropped:
            self.no_read = self.no_write = ("DROPPED", site)
            refs, self.refs = tuple(self.refs), set()
            self.mesh_stream.engine.post((FREE, self.mesh_stream.id, 0, 0, refs, (), (), None))

    @property
    def is_dropped(self) -> bool:
        return self.no_read is not None and self.no_read[0] == "DROPPED"


class Shard:
    """One tensor on each rank, which lives as long as this does. Its layout never changes."""

    __slots__ = ("__weakref__", "aliases", "meta", "ref")

    def __init__(self, meta: Meta, mesh_stream: MeshStream, aliases: Aliases | None = None) -> None:
        number = new_number()
        self.meta = meta
        self.aliases = aliases = aliases or Aliases(mesh_stream, number)
        self.ref = ref = (number, aliases.storage)
        aliases.refs.add(ref)

    def __del__(self, kind: int = FREE) -> None:
        aliases, ref = self.aliases, self.ref
        if ref in aliases.refs:
            aliases.refs.discard(ref)
            mesh_stream = aliases.mesh_stream
            mesh_stream.engine.post((kind, mesh_stream.id, 0, 0, (ref,), (), (), None))

    def disown(self, site: int) -> None:
        """Drop a shard that the workers do not have, and leave its aliases alone."""
        self.aliases.refs.discard(self.ref)
        self.aliases = Aliases(self.aliases.mesh_stream, self.aliases.storage)
        self.aliases.no_read = self.aliases.no_write = ("DROPPED", site)


def new_shards(outputs: Sequence[OutputMeta], mesh_stream: MeshStream, inputs: Sequence[Shard]) -> list[Shard]:
    shards = list(inputs)
    for meta, source in outputs:
        shards.append(Shard(meta, mesh_stream, shards[source].aliases if source >= 0 else None))
    return shards[len(inputs) :]


class Block:
    """Commands that are held back. Frees join them, for they must not overtake the ops that they follow."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.commands: deque[Command] = deque()
        self.kept: list[Any] = []  # What its commands need to stay alive.
        self.flags = flags.current()  # The workers have these before and after each of its commands.
        self.draws: dict[
            tuple[MeshStream, Effect], None
        ] = {}  # Where its commands may use the generators, the latest last.

    def join(self, engine: Engine) -> None:
        if self.engine is None:
            engine.send_flags(engine.everywhere(active.stream), self.flags)
            self.engine = engine
            engine.block_lock.acquire()
            engine.sink = self.commands
        elif self.engine is not engine:
            raise ValueError("A coalescing or compiled block works on one tensor engine. Give each its own block.")

    def add(self, command: Command, mesh_stream: MeshStream, inputs: Sequence[Shard], outputs: Sequence[Shard]) -> None:
        raise NotImplementedError

    def release(self, keeps: Callable[[Command], bool] = bool) -> None:
        """Queue the commands, or some of them. If Ctrl-C cuts this short, calling it again finishes it."""
        if engine := self.engine:
            engine.send_flags(engine.everywhere(active.stream), self.flags)  # Another thread may have sent its own.
            for _ in range(2):  # A finalizer may add a free at any moment.
                engine.queue.extend(filter(keeps, _draining(self.commands)))
                if engine.sink is self.commands:
                    engine.sink = engine.queue
            with contextlib.suppress(RuntimeError):  # It is not held.
                engine.block_lock.release()
            self.engine = None


def _draining(commands: deque[Command]) -> Iterator[Command]:
    """No Python runs while a list or a deque takes these, so Ctrl-C cannot come in between."""
    return itertools.islice(iter(commands.popleft, None), len(commands))


class Engine:
    """One per set of workers. All its meshes have it as `client`."""

    def __init__(self, shape: Shape, backend: Backend) -> None:
        self.shape, self.backend = shape, backend
        self.meshes: dict[Any, Any] = {}
        self.trials: dict[Any, Any] = {}  # What cached remote functions have returned.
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
        # The garbage collector soon stops visiting tuples of numbers, which counts when thousands are held.
        reads, makes = tuple(map(_ref_of, inputs)), tuple(map(_ref_of, outputs))
        writes = tuple(map(_ref_of, mutated)) if mutated else ()
        if kind and kind in (CALL, LEND, REPLAY):
            effect = detail.effect if kind == CALL else Effect.FLAGS
        if self.mirrors and effect and kind != REPLAY:  # A replay knows better which tensors it uses.
            self.mirrors.before(inputs, inputs if kind == LEND else mutated)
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
                self.between_streams(self.everywhere(mesh_stream.stream), flags.apply, undo)
        else:
            self.queue.append(command)
            self.room -= 1
            if self.room <= 0:
                self.send()
            elif not self._armed:
                self._arm()
        if self.mirrors and kind != LEND:
            self.mirrors.after(mutated)
        if self.is_here and effect > _READS and kind != LEND:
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
        now, block = flags.current(), active.block
        if not block:
            self.default_dtype = now[0]
            return None if now == self._flags else self.send_flags(self.everywhere(mesh_stream.stream), now)
        if now != block.flags:
            self.between_streams(self.everywhere(mesh_stream.stream), flags.apply, flags.changes(block.flags, now))
            return flags.changes(now, block.flags)
        return None

    def everywhere(self, stream: Any) -> MeshStream:
        return mesh_stream_of(self.meshes[layout_of(self.shape)], stream)

    def send_flags(self, mesh_stream: MeshStream, now: flags.Flags) -> None:
        if self.generators and now != self._flags:
            before = self._flags
            flags.engines.add(self)
            for engine in list(flags.engines):  # Others may have the same procs, and this one may get a Ctrl-C.
                if engine is self or now != engine._flags:
                    engine._flags = engine.default_dtype = None
            with setting("block", None):
                change = flags.apply if before else flags.start
                self.between_streams(mesh_stream, change, flags.changes(before or flags.DEFAULTS, now))
            self._flags, self.default_dtype = now, now[0]

    def between_streams(self, mesh_stream: MeshStream, function: Callable[..., Any], *args: Any) -> None:
        """Run a function on some ranks, after all that has been issued to any of their streams, and before the rest."""
        command = (SET, mesh_stream.id, new_number(), 0, (), (), (), (function, args))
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
        self.post((FORGET, mesh_stream.id, 0, 0, (), (), (), number))

    def _arm(self) -> None:
        try:
            self._armed = True
            self.backend.send_soon(functools.partial(self._flush_if_idle, self._outgoing[0]))
        except KeyboardInterrupt:
            self._armed = False
            raise

    def _flush_if_idle(self, sent: int) -> None:
        """A busy script sends its own batches, and would only be slowed."""
        self._armed = False
        if sent == self._outgoing[0]:
            self.flush()
        elif self.queue:
            self._arm()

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
        self, mesh_stream: MeshStream, inputs: Sequence[Shard], call: Call, guess: Callable[[], Any]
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
        command = (
            FETCH,
            mesh_stream.id,
            new_number(),
            call_sites.here(),
            [shard.ref for shard in inputs],
            (),
            (),
            call,
        )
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


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    """Set one attribute of `active` for a while."""
    before = getattr(active, name)
    setattr(active, name, value)
    try:
        yield
    finally:
        setattr(active, name, before)
