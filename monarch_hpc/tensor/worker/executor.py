"""One stream of one worker: a thread that runs commands in order, and turns each exception into a `Failure`."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from monarch_hpc.extension import running
from monarch_hpc.extension.encoding import format_exception
from monarch_hpc.extension.system import frames, once_cuda_runs, select_gpu
from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor import payload
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.commands import Call, Command, Failure, Ref, Spec, leaves, peers, place_in, prepare
from monarch_hpc.tensor.worker import collectives
from monarch_hpc.tensor.worker.groups import GroupRegistry, PeerLost, RankGroup
from monarch_hpc.tensor.worker.nccl import Turn
from monarch_hpc.tensor.worker.shared import Handoff
from monarch_hpc.torch_internals import is_view, tree_leaves

_MOST_FAILURES = 256
_DEATH_NOTICE = 2  # Seconds by which a broken connection may precede the news of its cause.
_PEER_ERRORS = ("/gloo/", "pair closure", "failed on another rank", "ranks broke off", "communicator was aborted")


def own_rank() -> int:
    """In a remote function, return the engine's number for this worker."""
    shards = active.worker.shards
    return shards.index_of(shards.rank)


class Inherited(Exception):
    """A command cannot run, for an input has failed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__()
        self.failure = failure


class Shards:
    """What the streams of one worker share."""

    def __init__(self, registry: GroupRegistry, gpu: int, index_of: Callable[[int], int]) -> None:
        self.registry, self.rank, self.gpu, self.index_of = registry, registry.rank, gpu, index_of
        self.values: dict[Ref, Any] = {}  # A tensor, or a `Failure`.
        self.failed_storages: dict[Any, Failure] = {}
        self.has_failures = False
        self.is_seeded_apart = False  # See `generators`.
        self.new_failures: list[Failure] = []  # Those that began here, until the controller collects them.
        self._prune_at = 1024

    def read(self, refs: Sequence[Ref]) -> list[Any]:
        values = list(map(self.values.__getitem__, refs))
        if self.has_failures:
            failures = [value for value in values if type(value) is Failure]
            failures += filter(None, (self.failed_storages.get(ref[1]) for ref in refs))
            if failures:
                raise Inherited(min(failures))
        return values

    def fail(self, failure: Failure, outputs: Sequence[Ref], mutated: Sequence[Ref]) -> None:
        self.has_failures = True
        self.values.update(dict.fromkeys(outputs, failure))
        for _, storage in mutated:
            self.failed_storages[storage] = min(failure, self.failed_storages.get(storage, failure))
        if len(self.failed_storages) > self._prune_at:
            for storage in set(self.failed_storages).difference([ref[1] for ref in list(self.values)]):
                self.failed_storages.pop(storage, None)
            self._prune_at = 2 * len(self.failed_storages) + 1024

    def failure_of(self, error: BaseException, command: Command) -> Failure:
        if isinstance(error, Inherited):
            return error.failure
        lost = error.rank if isinstance(error, PeerLost) else -1
        is_echo = any(mark in str(error) for mark in _PEER_ERRORS)
        trace = error.__traceback__
        while trace and frames.is_tensor_engine(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        text = format_exception(error.with_traceback(trace))
        failure = Failure(command[2], is_echo, self.rank, command[3], text, lost)
        if len(self.new_failures) < _MOST_FAILURES:
            self.new_failures.append(failure)
        return failure

    def store(self, refs: Sequence[Ref], call: Any, result: Any) -> None:
        """Keep the tensors in what a remote function or an endpoint returned."""
        tensors = [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if len(tensors) != len(call.specs):
            raise RuntimeError(
                f"{call.name} returned {len(tensors)} tensors, but its propagator predicted {len(call.specs)}."
            )
        for ref, tensor, spec in zip(refs, tensors, call.specs, strict=True):
            if (tensor.shape, tensor.dtype) != (spec.size, spec.dtype):
                _warn_once(call.name)
            self.values[ref] = tensor if tensor.stride() == spec.strides else _laid_out(tensor, spec)


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(f"{name} returned another shape or dtype than its propagator predicted.", stacklevel=1)


def _laid_out(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    """The controller decides what is a view and what a copy by the strides that it has predicted."""
    same = all(size < 2 or a == b for size, a, b in zip(spec.size, spec.strides, tensor.stride(), strict=False))
    if same or tensor.shape != spec.size or 0 in spec.strides:
        return tensor
    return tensor.new_empty_strided(spec.size, spec.strides).copy_(tensor)


class StreamExecutor:
    """Takes lists whose items are commands, or functions for what needs more than one stream or a port."""

    def __init__(self, shards: Shards, number: int, name: str) -> None:
        self.shards, self._number = shards, number
        self.inbox: SimpleQueue[list[Any] | None] = SimpleQueue()
        self.is_stopped = False
        self._actor = running.current_actor()
        self._generations: dict[int, int] = {}  # How often each of the user's groups has been rebuilt.
        self.thread = threading.Thread(target=self._serve, name=f"monarch-stream-{name}", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        active.worker = self
        running.act_as(self._actor)
        try:
            with once_cuda_runs(self._choose_stream):
                self._run_commands()
        except BaseException as error:  # Such as a broken CUDA context. Nobody must wait for this stream.
            running.fail(self._actor, f"Its thread {self.thread.name}", error)

    def _choose_stream(self) -> None:
        select_gpu(self.shards.gpu)
        if self._number:  # The main stream is CUDA's default, which actors use too.
            torch.cuda.set_stream(torch.cuda.Stream())

    def _run_commands(self) -> None:
        shards, forget = self.shards, self.shards.values.pop
        run = {kinds.OP: self._op, kinds.CALL: self._call, kinds.REDUCE: self._reduce, kinds.ALIAS: self._alias}
        # Waiting in a frame of its own keeps `once_cuda_runs` from watching this loop, and so slowing other streams.
        for items in iter(lambda: self.inbox.get(), None):
            for item in items:
                if self.is_stopped:
                    return
                if type(item) is not tuple:
                    item(self)
                elif item[0] == kinds.FREE:
                    for ref in item[4]:
                        forget(ref, None)
                else:
                    try:
                        run[item[0]](item)
                    except BaseException as error:
                        shards.fail(shards.failure_of(error, item), item[5], item[6])
            items = item = None  # type: ignore[assignment]

    def attempt(self, command: Command, work: Callable[[], Any]) -> Any:
        """Return what some work does, or its `Failure`."""
        try:
            return work()
        except BaseException as error:
            return self.shards.failure_of(error, command)

    def _op(self, command: Command) -> None:
        _, _, _, _, inputs, outputs, _, (data, numbers) = command
        recipe, run = prepare(data)
        values = self.shards.read(inputs)
        for index in recipe.reshaped:
            values[index] = values[index].detach()
        result = run(*values, *numbers)
        if not outputs:
            return
        if type(result) is torch.Tensor and not recipe.reshaped:
            if result.stride() == (spec := recipe.specs[0]).strides and result.dtype is spec.dtype:
                self.shards.values[outputs[0]] = result
                return
            made = [result]
        else:
            made = [*map(leaves(result).__getitem__, recipe.picks), *map(values.__getitem__, recipe.reshaped)]
        for ref, tensor, spec in zip(outputs, made, recipe.specs, strict=True):
            if tensor is not None and tensor.dtype is not spec.dtype and "backward" in recipe.name:
                tensor = tensor.to(spec.dtype)  # Autograd would, had the prediction not hidden the difference.
            if tensor is not None and tensor.stride() != spec.strides and not is_view(tensor):
                tensor = _laid_out(tensor, spec)
            self.shards.values[ref] = tensor

    def _alias(self, command: Command) -> None:
        inputs, outputs = command[4:6]
        self.shards.values.update(zip(outputs, self.shards.read(inputs)[len(inputs) - len(outputs) :], strict=True))

    def _call(self, command: Command) -> None:
        result = self.call(command)
        if command[7].specs is not None:
            self.shards.store(command[5], command[7], result)

    def call(self, command: Command) -> Any:
        """Run a function on the ranks that it is for. If it raises, its peers must not wait for its collectives."""
        call: Call = command[7]
        values = self.attempt(command, lambda: self.shards.read(command[4]))
        groups = [self._user_group(*group, type(values) is Failure) for group in call.groups]
        try:
            if type(values) is Failure:
                raise Inherited(values)
            if None in groups:
                raise RuntimeError("An input of this call has failed on another rank.")
            if call.ranks is None or place_in(call.ranks, self.shards.rank) is not None:
                wrappers = [group.for_user() for group in groups if group]
                function, args, kwargs = payload.unpack(call.payload, [one.detach() for one in values], wrappers)
                result = function(*args, *call.raw, **kwargs)
                for group in filter(None, groups):
                    group.finish()
                groups = []
                return result
        except Exception as error:
            for group in filter(None, groups):
                group.blame_death(error)
            raise
        finally:
            for group in filter(None, groups):
                group.close()
        return None

    def _user_group(self, number: int, mesh: kinds.Layout, dims: tuple[str, ...], has_failed: bool) -> RankGroup | None:
        """Agree with the peers on whether to run at all, and on whether a failure has left the group broken."""
        registry, members = self.shards.registry, peers(mesh, dims, self.shards.rank)
        name = (number, self._number, self._generations.get(number, 0))
        group = registry.group(name, members)
        with self._guarding(control := registry.group(self._number, members)):
            any_failed, any_closed = collectives.any_of(control, has_failed, group.is_closed)
        if any_closed:
            registry.discard(lambda other: other == name)
            self._generations[number] = name[2] + 1
            group = registry.group((number, self._number, name[2] + 1), members)
        if any_failed:
            return None
        group.backend()
        return group

    def forget_group(self, number: int) -> list[Any]:
        self._generations.pop(number, None)
        return self.shards.registry.discard(lambda name: type(name) is tuple and name[:2] == (number, self._number))

    @contextlib.contextmanager
    def _guarding(self, group: RankGroup) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if len(group.members) > 1:
                group.close()
            if "/gloo/" in str(error) or isinstance(error, torch.distributed.DistBackendError):
                self.shards.registry.any_lost.wait(_DEATH_NOTICE)
            group.blame_death(error)
            raise

    def _reduce(self, command: Command) -> None:
        _, mesh_stream, _, _, inputs, outputs, _, how = command
        group = self.shards.registry.group(self._number, peers(mesh_stream[0], how.dims, self.shards.rank))
        values = self.attempt(command, lambda: self.shards.read(inputs))
        failure = values if type(values) is Failure else None
        with self._guarding(group):
            tensor = collectives.dummy(how.source) if failure else values[0]
            result = None
            if collectives.fits(group, tensor, how, command[2]):
                result = collectives.reduce(group, tensor, how, in_place=not outputs and inputs[0] == inputs[1])
        if failure:
            raise Inherited(failure)
        if result is None:
            raise RuntimeError(
                f"reduce() cannot combine this rank's shard, {tensor.dtype} of shape {list(tensor.shape)}, with its "
                f"peers'. The controller has predicted {list(how.source.size)}. Check the remote function that made it."
            )
        if outputs:
            self.shards.values[outputs[0]] = result
        elif result is not values[1]:
            values[1].copy_(result)

    def transfer(self, command: Command, steps: list[tuple[str, RankGroup | Handoff, bool, Turn | None]]) -> None:
        """Do this stream's part of a SEND. Each step is to "send" or "receive", and says whether data travels."""

        def load(has_data: bool, copy: bool) -> Any:
            tensor = self.shards.read(command[4])[0]
            return collectives.dense(tensor, copy) if has_data else None

        def exchange(group: RankGroup, *value: Any) -> Any:
            with self._guarding(group):
                return collectives.send(group, *value) if value else collectives.receive(group)

        received = []
        for verb, way, has_data, turn in steps:
            if turn:
                turn.begin()
            if verb == "receive":
                is_here = isinstance(way, Handoff)
                received.append(self.attempt(command, way.take if is_here else functools.partial(exchange, way)))  # type: ignore[union-attr,arg-type]
            elif isinstance(way, Handoff):
                way.give(self.attempt(command, functools.partial(load, has_data, True)))
            else:
                value = self.attempt(command, functools.partial(load, has_data, False))
                self.attempt(command, functools.partial(exchange, way, value))
            if turn:
                turn.end()
        if failures := [value for value in received if type(value) is Failure]:
            self.shards.fail(min(failures), command[5], command[6])
        for tensor in [] if failures else [value for value in received if value is not None]:
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream())
            self.shards.values[command[5][0]] = tensor
