"""Torch's default random generator, of which the script and each rank have a copy.

To the program they are one, as long as the ranks agree. A seed goes to the ranks. After they have drawn, the script's
next draw first fetches the state of the first of them, and later hands its new state to all that still have that one.
A rank that `builtins.random` has seeded takes no part in this, until the program sets a seed under its mesh.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from monarch_hpc import torch_internals
from monarch_hpc.extension.futures import wait
from monarch_hpc.extension.system import frames
from monarch_hpc.tensor.base.active import active, locally, setting
from monarch_hpc.tensor.base.patches import Changes, routing, wrapping
from monarch_hpc.tensor.commands import CALL, Call, Effect, Spec
from monarch_hpc.tensor.engine.checks import mesh_stream_for
from monarch_hpc.tensor.engine.client import Engine
from monarch_hpc.tensor.engine.fakes import Meta, meta_of
from monarch_hpc.tensor.engine.shards import MeshStream, Shard, active_mesh_stream, mesh_stream_of, shards_of
from monarch_hpc.tensor.failures import DeviceException
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values.local import download
from monarch_hpc.tensor.values.tensor import Tensor, wrap

_DEFAULT = torch.default_generator
_get, _set, _seed_of = torch.Generator.get_state, torch.Generator.set_state, torch.Generator.initial_seed
_CUDA_STATE = "_monarch_cuda_state"
_REWINDERS = ("torch.random", "torch.utils.checkpoint")
_MOST_CHOSEN = 1 << 40  # Torch starts with a seed of 64 random bits, and people choose small ones.


@functools.cache
def _state_meta() -> Meta:
    with locally():
        return meta_of(Spec.of(_get(_DEFAULT)))


def empty_state(*_: object) -> torch.Tensor:
    return torch.empty(_state_meta().spec.size, dtype=torch.uint8, device="cpu")


def bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes) if state.is_cpu and state.is_contiguous() else b""


def current_state() -> bytes:
    return bytes_of(_get(_DEFAULT))


def tensor_of(state: bytes) -> torch.Tensor:
    with locally():
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def keep_apart() -> None:
    """On a worker, note that its generators have been given a state of their own."""
    if active.worker:
        active.worker.shards.is_seeded_apart = True


def _take(state: bytes) -> None:
    active.worker.shards.is_seeded_apart = False
    _set(_DEFAULT, tensor_of(state))


def _follow(state: bytes, if_was: bytes | None, cuda_call: tuple[Any, ...]) -> None:
    if not active.worker.shards.is_seeded_apart:
        if if_was in (None, current_state()):
            _take(state)
        if cuda_call:
            _on_cuda(*cuda_call)


def _shared_state() -> bytes | None:
    return None if active.worker.shards.is_seeded_apart else current_state()


def _save(with_cuda: bool) -> torch.Tensor:
    state = _get(_DEFAULT)
    if with_cuda and torch.cuda.is_initialized():
        setattr(state.untyped_storage(), _CUDA_STATE, torch.cuda.get_rng_state())
    return state


def _restore(state: torch.Tensor) -> None:
    _set(_DEFAULT, state)
    if (cuda := getattr(state.untyped_storage(), _CUDA_STATE, None)) is not None:
        torch.cuda.set_rng_state(cuda)


def _on_cuda(name: str, *args: Any) -> Any:
    return getattr(torch.cuda, name)(*(tensor_of(arg) if type(arg) is bytes else arg for arg in args))


_CUDA = meta_of(Spec((16,), (1,), 0, torch.uint8, "cpu", 16))  # A seed and an offset.
_FETCH = Call("the generator's state", Packer((_shared_state, (), {})).data, effect=Effect.READS)


def _issue(mesh_stream: MeshStream, function: Callable[..., Any], *args: Any, result: Meta | None = None) -> Any:
    packed, made = Packer((function, args, {})), [Shard(result, mesh_stream)] if result else []
    call = Call("the generator's state", packed.data, specs=(result.spec,) if result else None, effect=Effect.DRAWS)
    mesh_stream.issue(CALL, shards_of(packed.tensors), made, (), call)
    return wrap(made[0]) if made else None


class _ScriptGenerator:
    """What this process knows of its engines' generators."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.engines: dict[Engine, Generators] = {}
        self.ahead: MeshStream | None = None  # Its ranks may have drawn since the script's generator was last theirs.
        self.on_gpu: MeshStream | None = None  # The latest that has drawn there.
        self.is_seeded = False
        # For each state that the script has read outside a mesh, its bytes and the ranks' states of that moment.
        self.saved: Any = WeakIdKeyDictionary()

    def catch_up(self) -> None:
        if self.ahead and _is_the_programs():
            self.ahead.engine.generators.fetch()()


script = _ScriptGenerator()


def _is_the_programs() -> bool:
    """Tell a call of the user's from one on a worker's stream, or one that only predicts a result."""
    return not (active.worker or active.is_faking)


def is_seeded() -> bool:
    return script.is_seeded or _seed_of(_DEFAULT) < _MOST_CHOSEN or torch_internals.has_seeded_cuda()


@functools.cache
def _watch_draws() -> Any:
    return torch_internals.call_before_draws(script.catch_up)


class Generators:
    """Those of one engine's ranks."""

    def __init__(self, mesh: Any) -> None:
        self._mesh, self._engine = mesh, mesh.client
        self._state: bytes | None = None  # The script's, when it was last the ranks' too.
        self._stream = None  # Of the latest random op.
        self.is_due = is_seeded()  # Whether all ranks get the script's state, or only those that keep step with it.
        self.cuda_call: tuple[Any, ...] = ("manual_seed_all", _seed_of(_DEFAULT)) if self.is_due else ()
        script.engines[self._engine] = self

    def send(self, mesh_stream: MeshStream) -> None:
        """Hand the ranks what has happened to the script's generators."""
        if (state := current_state()) == self._state and not (self.is_due or self.cuda_call):
            return
        everywhere = mesh_stream_of(self._mesh, mesh_stream.stream)
        with setting("block", None):
            if self._state is None and not self.is_due:
                self._engine.between_streams(_first_of(everywhere), _follow, state, None, ())
            if_was = None if self.is_due else self._state or state
            self._engine.between_streams(everywhere, _follow, state, if_was, self.cuda_call)
        self._state, self.is_due, self.cuda_call = state, False, ()

    def before(self, mesh_stream: MeshStream, effect: Effect) -> None:
        """A command that may draw is about to be issued."""
        block, is_first = active.block, not (active.block and any(one > Effect.CALLS for _, one in active.block.draws))
        if block:
            block.draws[mesh_stream, effect] = block.draws.pop((mesh_stream, effect), None)
        if effect is Effect.CALLS and self._state is None and not self.is_due:
            return  # With no seed, a remote function draws from its rank's own generator.
        self.send(mesh_stream)
        if effect is not Effect.CALLS:
            with setting("block", None if is_first else block):  # What came before a block is no part of its replays.
                self._order(mesh_stream)
            self._stream = mesh_stream.stream
        if effect is Effect.DRAWS_ON_GPU:
            script.on_gpu = mesh_stream
        else:
            _watch_draws()
            script.ahead = mesh_stream

    def _order(self, mesh_stream: MeshStream) -> None:
        if self._stream not in (None, mesh_stream.stream):
            self._engine.between_streams(mesh_stream, tuple)

    def share(self, mesh_stream: MeshStream) -> None:
        """Give the script's new state to the ranks of one mesh stream."""
        self._state = state = current_state()
        with _outside_block():
            self._engine.between_streams(mesh_stream, _take, state)

    def fetch(self) -> Callable[[], None]:
        """Ask the ranks that are ahead for their state, and return what waits for it and makes it the script's."""
        if not (mesh_stream := script.ahead) or mesh_stream.engine is not self._engine:
            return tuple  # type: ignore[return-value]
        with _outside_block():
            self._order(_first_of(mesh_stream))
            answer = _first_of(mesh_stream).ask([], _FETCH, current_state)

        def adopt() -> None:
            with contextlib.suppress(DeviceException):
                if answer.done() or not self._engine.is_over:
                    for state in filter(None, wait(answer)):
                        _set(_DEFAULT, tensor_of(state))
                        self._state = state
            script.ahead = None

        return adopt

    def save(self, with_cuda: bool) -> Tensor:
        with setting("block", None):
            return _issue(mesh_stream_of(self._mesh, active.stream), _save, with_cuda, result=_state_meta())

    def restore(self, saved: Tensor) -> None:
        self.is_due, self._state = False, current_state()
        with setting("block", None):
            _issue(mesh_stream_of(self._mesh, saved.stream), _restore, saved)

    def forget(self) -> None:
        script.engines.pop(self._engine, None)
        if script.ahead and script.ahead.engine is self._engine:
            script.ahead = None
        if script.on_gpu and script.on_gpu.engine is self._engine:
            script.on_gpu = None


def _outside_block() -> AbstractContextManager[None]:
    """Send what a block holds, if that may draw. A block that is cut short is not replayed."""
    if active.block and active.block.draws:
        active.block.release()
    return setting("block", None)


def _first_of(mesh_stream: MeshStream) -> MeshStream:
    return mesh_stream_of(mesh_stream.mesh.slice(**dict.fromkeys(mesh_stream.mesh.names, 0)), mesh_stream.stream)


def _drawing_stream() -> MeshStream | None:
    """Return where the program's draws go now, unless that is the script's own generator."""
    if active.mesh is not None and not active.mesh.client.is_here and torch_internals.is_dispatching():
        return active_mesh_stream()
    return None


def _get_state(generator: torch.Generator) -> torch.Tensor:
    if generator is not _DEFAULT or not _is_the_programs():
        return _get(generator)
    # These two save CUDA's state only if the script has started CUDA, so it comes along with the CPU's.
    with_cuda = frames.is_in_module(sys._getframe(1).f_back, _REWINDERS)
    if mesh_stream := _drawing_stream():
        return _issue(mesh_stream, _save, with_cuda, result=_state_meta())
    script.catch_up()
    state = _get(generator)
    script.saved[state] = current_state(), {one: one.save(with_cuda) for one in list(script.engines.values())}
    script.ahead = None
    return state


def _set_state(generator: torch.Generator, state: torch.Tensor) -> torch.Generator:
    is_ours = generator is _DEFAULT and _is_the_programs()
    if isinstance(state, Tensor):
        mesh_stream = mesh_stream_for("set_rng_state", [state]) if is_ours else None
        if mesh_stream and not (mesh_stream.engine.is_here or mesh_stream.engine.is_over):
            _issue(mesh_stream, _restore, state)
            return generator
        state = download(state, "Generator.set_state()")
    was, saved = script.saved[state] if is_ours and state in script.saved else (None, None)
    if not saved or was != bytes_of(state):
        return _reseed(_set, generator, state)
    _set(generator, state)
    for generators in list(script.engines.values()):
        if generators in saved:
            generators.restore(saved[generators])
    script.ahead = None
    return generator


def _reseed(method: Callable[..., Any], generator: torch.Generator, *args: Any) -> Any:
    """Under a mesh, a seed goes to its ranks. Outside of one, it goes to all."""
    if generator is not _DEFAULT or not _is_the_programs():
        return method(generator, *args)
    mesh_stream = _drawing_stream()
    if own := mesh_stream and mesh_stream.engine.generators:
        own.send(mesh_stream)
    result = method(generator, *args)
    script.ahead, script.is_seeded = None, True
    if own:
        own.share(mesh_stream)
        if active.block:
            active.block.release()  # A replay would not seed the script's own generator.
    for generators in [] if mesh_stream else list(script.engines.values()):
        generators.is_due = True
    return result


def _seed_cuda(name: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """`name` is that of the function that does the same to a worker's one GPU."""
    if not _is_the_programs():
        return original(*args, **kwargs)
    values, mesh_stream = [*args, *kwargs.values()][:1], _drawing_stream()
    if name == "set_rng_state" and isinstance(values[0], Tensor):
        return _issue(mesh_stream_for("torch.cuda.set_rng_state", values), _on_cuda, name, *values)
    original(*args, **kwargs)
    if name == "set_rng_state" and values[0] in script.saved:  # The script's own GPU gets back what it had.
        return None
    call = name, *(bytes_of(value) if name == "set_rng_state" else int(value) for value in values)
    if mesh_stream and mesh_stream.engine.generators:
        mesh_stream.engine.generators.send(mesh_stream)
        mesh_stream.engine.between_streams(mesh_stream, _on_cuda, *call)
    for generators in [] if mesh_stream else list(script.engines.values()):
        generators.cuda_call = call
    return None


def _get_cuda_state(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    if _is_the_programs() and (mesh_stream := _drawing_stream()):
        return _issue(mesh_stream, _on_cuda, "get_rng_state", result=_CUDA)
    if _is_the_programs() and (mesh_stream := script.on_gpu) and not frames.is_in_module(sys._getframe(1), _REWINDERS):
        first = _issue(_first_of(mesh_stream), _on_cuda, "get_rng_state", result=_CUDA)
        return download(first, "torch.cuda.get_rng_state()")
    state = original(*args, **kwargs)
    script.saved[state] = None, {}
    return state


@contextlib.contextmanager
def _following() -> Iterator[None]:
    """All of torch's functions for the CPU's generator end in these methods, whatever name they were imported by."""
    methods: dict[str, Any] = {"get_state": _get_state, "set_state": _set_state}
    for name in ("manual_seed", "seed"):
        methods[name] = _reseeding(getattr(torch.Generator, name))
    for name in ("initial_seed", "clone_state", "__reduce__"):  # A state that was restored on the ranks has its seed.
        methods[name] = _reading(getattr(torch.Generator, name))
    with contextlib.ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(torch_internals.replacing_method(torch.Generator, name, method))
        yield


def _reading(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read(generator: torch.Generator) -> Any:
        if generator is _DEFAULT:
            script.catch_up()
        return method(generator)

    return read


def _reseeding(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda generator, *args: _reseed(method, generator, *args)


def _forking(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    """A forked child goes on from the script's generator."""

    def start_caught_up(process: BaseProcess) -> None:
        script.catch_up()
        start(process)

    return start_caught_up


_CUDA_MODULES = torch.cuda, torch.cuda.random
_CUDA_SETTERS = "manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state"
CHANGES = Changes(
    while_running=[
        _following,
        wrapping(BaseProcess, "start", _forking),
        *(routing(module, "get_rng_state", _get_cuda_state) for module in _CUDA_MODULES),
        *(routing(module, name, _seed_cuda, name) for module in _CUDA_MODULES for name in _CUDA_SETTERS),
    ]
)
