"""The controller's side of an engine: what is active, the books on each shard, and the queue of commands."""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from monarch_hpc.runtime.calls.future import Future
from monarch_hpc.runtime.locks import RLock
from monarch_hpc.shape import Shape
from monarch_hpc.tensor import flags, sites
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
    LaneId,
    Ref,
    layout_of,
)
from monarch_hpc.tensor.plans import Meta, Output

T = TypeVar("T")
BATCH = 256
NO_MESH = (
    "Ops and remote functions with no distributed tensor require an active device mesh. Use `with mesh.activate():`."
)
new_number = itertools.count(1).__next__
_ref_of = operator.attrgetter("ref")
_READS = Effect.READS


class Active(threading.local):
    """What the running thread has activated."""

    mesh: Any = None
    stream: Any = None
    block: Block | None = None
    misuse: str | None = None  # The text of the latest. Python's operators swallow the error.
    stand_in: Callable[[Any], Any] | None = None  # While a propagator runs, this makes a tensor's fake.
    worker: Any = None  # On a worker's stream, its executor.
    loan: Any = None  # While the arguments of an endpoint are pickled, this takes their tensors.


active = Active()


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

    def catch_up(self, lane: LaneId) -> Future[Any]:
        """Finish when all streams on the lane's ranks have run what was sent."""

    def close(self) -> None: ...


class Lane:
    """One stream on one mesh."""

    __slots__ = ("engine", "id", "mesh", "stream")

    def __init__(self, mesh: Any, stream: Any) -> None:
        self.engine: Engine = mesh.client
        self.mesh, self.stream = mesh, stream
        self.id: LaneId = (layout_of(mesh._shape), stream._number, stream.name)


def lane_of(mesh: Any, stream: Any) -> Lane:
    if mesh is None:
        raise TypeError(NO_MESH)
    return mesh._lanes.get(stream) or mesh._lanes.setdefault(stream, Lane(mesh, stream))


class Aliases:
    """The shards of one storage on one lane, and what may be done with them."""

    no_read: tuple[str, int] | None = None  # The code of the error, and the site of its cause.
    no_write: tuple[str, int] | None = None
    loans = 0
    is_read_only = False
    is_fixed = False  # Whether its size is, as after it was shared with NumPy.
    constant: Any = None  # A local copy of a 0-d tensor that is known to be the same on all ranks.

    def __init__(self, lane: Lane, storage: Any) -> None:
        self.lane, self.storage = lane, storage
        self.refs: set[Ref] = set()

    def drop(self, site: int) -> None:
        if not self.is_dropped:
            self.no_read = self.no_write = ("DROPPED", site)
            refs, self.refs = tuple(self.refs), set()
            self.lane.engine.post((FREE, self.lane.id, 0, 0, refs, (), (), None))

    @property
    def is_dropped(self) -> bool:
        return self.no_read is not None and self.no_read[0] == "DROPPED"


class Shard:
    """One tensor on each rank, which lives as long as this does. Its layout never changes."""

    __slots__ = ("__weakref__", "aliases", "meta", "ref")

    def __init__(self, meta: Meta, lane: Lane, aliases: Aliases | None = None) -> None:
        number = new_number()
        self.meta = meta
        self.aliases = aliases = aliases or Aliases(lane, number)
        self.ref = ref = (number, aliases.storage)
        aliases.refs.add(ref)

    def __del__(self, kind: int = FREE) -> None:
        aliases, ref = self.aliases, self.ref
        if ref in aliases.refs:
            aliases.refs.discard(ref)
            lane = aliases.lane
            lane.engine.post((kind, lane.id, 0, 0, (ref,), (), (), None))

    def disown(self, site: int) -> None:
        """Drop a shard that the workers do not have, and leave its aliases alone."""
        self.aliases.refs.discard(self.ref)
        self.aliases = Aliases(self.aliases.lane, self.aliases.storage)
        self.aliases.no_read = self.aliases.no_write = ("DROPPED", site)


def new_shards(outputs: Sequence[Output], lane: Lane, inputs: Sequence[Shard]) -> list[Shard]:
    shards = list(inputs)
    for meta, source in outputs:
        shards.append(Shard(meta, lane, shards[source].aliases if source >= 0 else None))
    return shards[len(inputs) :]


class Block:
    """Commands that are held back. Frees join them, for they must not overtake the ops that they follow."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.commands: deque[Command] = deque()
        self.kept: list[Any] = []  # What its commands need to stay alive.
        self.flags = flags.current()  # The workers have these before and after each of its commands.

    def join(self, engine: Engine) -> None:
        if self.engine is None:
            engine.send_flags(engine.everywhere(active.stream), self.flags)
            if engine.mirrors:
                engine.mirrors.before_block()
            engine.block_lock.acquire()
            self.engine, engine.sink = engine, self.commands
        elif self.engine is not engine:
            raise ValueError("A coalescing or compiled block works on one tensor engine. Give each its own block.")

    def add(self, command: Command, lane: Lane, inputs: Sequence[Shard], outputs: Sequence[Shard]) -> None:
        raise NotImplementedError

    def release(self, keeps: Callable[[Command], bool] = bool) -> None:
        """Queue the commands, or some of them."""
        if engine := self.engine:
            for _ in range(2):  # A finalizer may add a free at any moment.
                while self.commands:
                    if keeps(command := self.commands.popleft()):
                        engine.queue.append(command)
                engine.sink = engine.queue
            self.engine = None
            engine.block_lock.release()


class Engine:
    """One per set of workers. All its meshes have it as `client`."""

    def __init__(self, shape: Shape, backend: Backend) -> None:
        self.shape, self.backend = shape, backend
        self.meshes: dict[Any, Any] = {}
        self.trials: dict[Any, Any] = {}  # What cached remote functions have returned.
        self.queue = backend.queue
        self.sink = self.queue  # Where frees go.
        self.block_lock = threading.Lock()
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
        lane: Lane,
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
            effect = detail.effect if kind == CALL else Effect.CALLS
        if block := active.block:
            block.join(self)
        undo = self._prepare(kind, lane, effect, inputs, mutated) if effect > _READS or self.mirrors else None
        command = (kind, lane.id, new_number(), site, reads, makes, writes, detail)
        for shard in mutated:
            shard.aliases.constant = None
        if block:
            block.add(command, lane, inputs, outputs)
            if undo:
                self.between_streams(self.everywhere(lane.stream), flags.apply, undo)
        else:
            self.queue.append(command)
            self.room -= 1
            if self.room <= 0:
                self.send()
            elif not self._armed:
                self._arm()
        if self.mirrors:
            self.mirrors.after_block() if kind == REPLAY else self.mirrors.after(inputs if kind == LEND else mutated)
        if self.is_here and effect > _READS and kind != LEND and not block:
            self.send()
            self.backend.catch_up(lane.id)._result()  # Its ranks use this process's own flags and generator.

    def _prepare(self, kind: int, lane: Lane, effect: Effect, inputs: Sequence[Shard], mutated: Any) -> Any:
        """Bring up to date what a command needs on the workers. In a block, return the flags to set after it."""
        if self.mirrors and effect:
            self.mirrors.before_block() if kind == REPLAY else self.mirrors.before(inputs, bool(mutated))
        if effect < Effect.FLAGS or not self.generators:
            return None
        if effect > Effect.FLAGS:
            self.generators.before(lane, effect)
        now, block = flags.current(), active.block
        if not block:
            return None if now == self._flags else self.send_flags(self.everywhere(lane.stream), now)
        if now != block.flags:
            self.between_streams(self.everywhere(lane.stream), flags.apply, flags.changes(block.flags, now))
            return flags.changes(now, block.flags)
        return None

    def everywhere(self, stream: Any) -> Lane:
        return lane_of(self.meshes[layout_of(self.shape)], stream)

    def send_flags(self, lane: Lane, now: flags.Flags) -> None:
        if self.generators and now != self._flags:
            with setting("block", None):
                change = flags.apply if self._flags else flags.start
                self.between_streams(lane, change, flags.changes(self._flags or flags.DEFAULTS, now))
            self._flags, self.default_dtype = now, now[0]

    def between_streams(self, lane: Lane, function: Callable[..., Any], *args: Any) -> None:
        """Run a function on some ranks, after all that has been issued to any of their streams, and before the rest."""
        command = (SET, lane.id, new_number(), 0, (), (), (), (function, args))
        if block := active.block:
            block.join(self)
        (block.commands if block else self.queue).append(command)

    def post(self, command: Command) -> None:
        """Queue a command from a finalizer."""
        if not self.is_over:
            self.sink.append(command)
            if not self._armed:
                self._arm()

    def forget(self, lane: Lane, number: int) -> None:
        self.post((FORGET, lane.id, 0, 0, (), (), (), number))

    def _arm(self) -> None:
        self._armed = True
        self.backend.send_soon(self.flush)

    def flush(self) -> None:
        with self._flush_lock:
            self._armed = False
            first, batch = self._outgoing
            # Ctrl-C may come between any two of these lines, but not inside the next.
            batch.extend(itertools.islice(iter(self.queue.popleft, None), len(self.queue)))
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

    def ask(self, lane: Lane, inputs: Sequence[Shard], call: Call, guess: Callable[[], Any]) -> Future[list[Any]]:
        if active.block:
            raise NotImplementedError(
                "A fetch or item() cannot be inside a coalescing or compiled block, which has not been sent yet. Read "
                "the value after it. If an optimizer is reading its step count, give it fused=True."
            )
        self._prepare(FETCH, lane, call.effect, inputs, ())
        self.room -= 8 + len(call.payload) // 256
        self.send()
        command = (FETCH, lane.id, new_number(), sites.here(), [shard.ref for shard in inputs], (), (), call)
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
            if self.generators:
                steps.callback(self.generators.fetch())
            steps.callback(self.backend.close)
            steps.callback(self.abandon)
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
