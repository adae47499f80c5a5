"""The backend of a simulated engine. It notes each command as it is issued, and later describes it as a message."""

from __future__ import annotations

import bisect
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from monarch_hpc import torch_internals
from monarch_hpc.extension.futures import Future, finished, following, wait
from monarch_hpc.shape import Shape
from monarch_hpc.simulator import config, messages
from monarch_hpc.simulator.command_history import Command, Origin
from monarch_hpc.simulator.known_values import KnownValues
from monarch_hpc.simulator.messages import TensorRef
from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.commands import Layout, MeshStreamId, Ref
from monarch_hpc.tensor.engine.client import Backend
from monarch_hpc.tensor.engine.shards import new_number

AWAIT = -1  # A kind of command that only the simulator has. Its detail is the number of a fetch.
_FETCHES = ("fetch_shard", "aten.")  # The names of those that run no function of the user's.


class _ForwardingQueue(deque[kinds.Command]):
    """A queue that is always empty, for it hands each command on."""

    def __init__(self, take: Callable[[kinds.Command], None]) -> None:
        super().__init__()
        self._take = take

    def append(self, command: kinds.Command) -> None:
        self._take(command)

    def extend(self, commands: Iterable[kinds.Command]) -> None:
        for command in commands:
            self.append(command)


class RecordingBackend(Backend):
    def __init__(self, on_close: Callable[[], Any]) -> None:
        self.queue, self._on_close = _ForwardingQueue(self._note), on_close
        self._noted: deque[tuple[kinds.Command, int, int]] = deque()  # With the time, and the site of a forward op.
        self._followed: list[tuple[kinds.Command, int, int]] = []
        self._known, self._guesses = KnownValues(), dict[str, None]()
        self._forward_sites: dict[int, int] = {}  # By the number of an autograd node.
        self._label_starts: list[int] = []
        self._labels: list[str] = []
        self._recordings: dict[int, kinds.Recording] = {}
        self._tensors: dict[Ref, TensorRef] = {}
        config.labels.recorders.add(self)
        self.relabel()

    def relabel(self) -> None:
        """Labels go by the commands' numbers, since a held block arrives here only at its end."""
        self._label_starts.append(new_number())
        self._labels.append(" ".join(config.labels.texts))

    def _note(self, command: kinds.Command) -> None:
        forward = 0
        if node := torch_internals.running_node():
            forward = self._forward_sites.get(torch_internals.node_number(node), 0)
        elif command[2]:
            self._forward_sites.setdefault(torch_internals.next_node_number() - 1, command[3])
        self._noted.append((command, time.perf_counter_ns(), forward))

    def ask(self, command: kinds.Command, guess: Callable[[], Any]) -> Future[list[Any]]:
        return self._awaited(command, wait(super().ask(command, guess)))

    def catch_up(self, mesh_stream: MeshStreamId) -> Future[Any]:
        return self._awaited((kinds.FETCH, mesh_stream, new_number(), call_sites.here(), (), (), (), None), None)

    def _awaited(self, fetch: kinds.Command, value: Any) -> Future[Any]:
        def read() -> Any:
            self._note((AWAIT, fetch[1], 0, fetch[3], (), (), (), fetch[2]))
            return value

        self._note(fetch)
        return following(finished(None), read)

    def close(self) -> None:
        self._on_close()

    def take(self) -> list[Command]:
        """Return what has been issued since the last time."""
        self._follow()
        taken, followed, self._followed = list[Command](), self._followed, []
        for raw, timestamp, forward in followed:
            label = self._labels[bisect.bisect(self._label_starts, raw[2]) - 1] if raw[2] else ""
            ranks, origin = _shape(raw[1][0]).ndslice, _origin(raw[3], forward)
            taken += [Command(timestamp, ranks, msg, origin, label, raw) for msg in self._describe(raw)]
        self._forward_sites.clear()
        return taken

    def _follow(self) -> None:
        while self._noted:
            noted, timestamp, forward = self._noted.popleft()
            for raw in self._expanded(noted):
                self._known.follow(raw)
                self._followed.append((raw, timestamp, forward))

    def value_of(self, ref: Ref) -> Any:
        self._follow()
        if (value := self._known.get(ref)) is None:
            self._guesses[call_sites.user_line(call_sites.here())] = None
        return value

    def take_guesses(self) -> tuple[str, ...]:
        """Return the lines that have read an unknown value since the last time."""
        lines, self._guesses = tuple(self._guesses), {}
        return lines

    def _expanded(self, command: kinds.Command) -> Iterator[kinds.Command]:
        if command[0] == kinds.DEFINE:
            self._recordings[command[2]] = command[7]
        elif command[0] == kinds.FORGET:
            self._recordings.pop(command[7], None)
        elif command[0] == kinds.REPLAY:
            yield from kinds.expand(self._recordings[command[7]], command)
        else:
            yield command

    def _made(self, refs: Any, specs: Any) -> tuple[TensorRef, ...]:
        made = tuple(map(TensorRef, specs or ()))
        self._tensors.update(zip(refs, made, strict=True))
        return made

    def _describe(self, raw: kinds.Command) -> Iterator[Any]:
        kind, (layout, _, stream), number, _, inputs, outputs, _, detail = raw
        if kind == kinds.FREE:
            yield messages.DeleteRefs(tuple(filter(None, (self._tensors.pop(ref, None) for ref in inputs))))
            return
        given = [self._tensors[ref] for ref in inputs]
        if kind == kinds.OP:
            yield self._op(raw, given)
        elif kind == kinds.CALL:
            yield self._call(raw, given) if raw[3] else messages.MakeViews(self._made(outputs, detail.specs))
        elif kind == kinds.REDUCE:
            result = self._made(outputs, [detail.result])[0] if outputs else given[1]
            how = detail.dims, detail.kind, detail.scatter, result is given[0], None if outputs else result
            yield messages.Reduce(result, given[0], given[0].factory, _shape(layout), stream, *how)
        elif kind == kinds.SEND and detail.senders:
            (result,), (target, _, to_stream) = self._made(outputs, [detail.spec]), detail.target
            senders, receivers = _shape(detail.senders).ndslice, _shape(target).ndslice
            yield messages.SendTensor(result, senders, receivers, given[0], result.factory, stream, to_stream)
        elif kind in (kinds.HANDOVER, kinds.ALIAS):
            made = self._made(outputs, [tensor.spec for tensor in given[len(given) - len(outputs) :]])
            yield messages.MakeViews(made) if kind == kinds.ALIAS else messages.WaitEvent(detail[2], stream)
        elif kind == kinds.FETCH:
            if detail and not detail.name.startswith(_FETCHES):
                yield self._call(raw, given)
            yield messages.Fetch(number, detail and stream)
        elif kind == AWAIT:
            yield messages.AwaitFetch(detail)

    def _op(self, raw: kinds.Command, given: list[TensorRef]) -> Any:
        recipe, values = kinds.load_recipe(raw[7][0]), [*given, *raw[7][1]]
        made, mutated = self._made(raw[5], recipe.specs), self._mutated(raw)
        if made and not mutated and {ref[1] for ref in raw[5]} <= {ref[1] for ref in raw[4]}:
            return messages.MakeViews(made)
        (args, kwargs), (layout, _, stream) = kinds.fill_both(recipe.args, recipe.kwargs, values), raw[1]
        return messages.CallFunction(
            raw[2], made, mutated, recipe.name, tuple(args), kwargs, stream, _shape(layout), []
        )

    def _call(self, raw: kinds.Command, given: list[TensorRef]) -> messages.CallFunction:
        call, (layout, _, stream) = raw[7], raw[1]
        function = messages.RemoteFunction(call.name)
        function.payload, function.raw = call.payload, call.raw
        where = stream, _shape(call.ranks or layout), [(_shape(mesh), dims) for _, mesh, dims in call.groups]
        made = self._made(raw[5], call.specs)
        return messages.CallFunction(raw[2], made, self._mutated(raw), function, tuple(given), {}, *where)

    def _mutated(self, raw: kinds.Command) -> tuple[TensorRef, ...]:
        """In a replay, each command also counts as one that mutates a token."""
        return tuple(self._tensors[ref] for ref in raw[6] if ref in raw[4])


@functools.lru_cache(4096)
def _shape(layout: Layout) -> Shape:
    return Shape(layout[0], kinds.ranks_of(layout))


@functools.cache
def _origin(site: int, forward: int) -> Origin:
    frames = tuple((frame.filename, frame.lineno or 0, frame.name) for frame in call_sites.user_stack(site))
    return Origin(call_sites.user_line(forward or site), frames)
