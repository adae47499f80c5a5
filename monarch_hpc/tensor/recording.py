"""Blocks of commands: `coalescing` sends them together, and `compile` replays them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor import private, sites
from monarch_hpc.tensor.checks import Problems, misuse
from monarch_hpc.tensor.client import Aliases, Block, Engine, Lane, Shard, active, new_number, setting
from monarch_hpc.tensor.commands import Command, Recording, Ref, Spec, Transfer
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.propagation import split
from monarch_hpc.tensor.tensor import Tensor, wrap

_MOST_RECORDINGS = 256
_TOKEN = Spec((0,), (1,), 0, torch.uint8, "cpu", 0)
_MAKE_TOKEN = kinds.Call("compile", Packer((torch.empty, (0,), {"dtype": torch.uint8})).data, specs=(_TOKEN,))


class _Held(Block):
    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakSet[Shard] = weakref.WeakSet()

    def add(self, command: Command, lane: Lane, inputs: Sequence[Shard], outputs: Sequence[Shard]) -> None:
        self.commands.append(command)
        self.made.update(outputs)

    def discard(self, site: int) -> None:
        """Drop what the block has made, and queue only its frees and the ends of its borrows."""
        for shard in list(self.made):
            shard.disown(site)
        self.release(lambda command: not command[2])


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Hold commands, and send them as one batch at the end of the outermost block. An exception discards them."""
    if active.block:
        yield
        return
    block = _Held()
    try:
        with setting("block", block):
            yield
    except BaseException:
        block.discard(sites.here())
        raise
    if engine := block.engine:
        engine.room -= len(block.commands)
        block.release()
        engine.send()


class _Recorder(_Held):
    def __init__(self) -> None:
        super().__init__()
        self.own: set[Ref] = set()
        self.captured: dict[Ref, Shard] = {}
        self.lanes: dict[kinds.LaneId, Lane] = {}

    def add(self, command: Command, lane: Lane, inputs: Sequence[Shard], outputs: Sequence[Shard]) -> None:
        super().add(command, lane, inputs, outputs)
        self.lanes.update((shard.aliases.lane.id, shard.aliases.lane) for shard in outputs)
        self.lanes[lane.id] = lane
        self.captured.update((shard.ref, shard) for shard in inputs if shard.ref not in self.own)
        self.own.update(shard.ref for shard in outputs)


def _refuse_grad(name: str, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and (bad := {id(one): ("REQUIRES_GRAD", 0) for one in tensors if one.requires_grad}):
        raise misuse(name, tensors, {}, bad)


class _Program:
    """One run of a function, as commands."""

    def __init__(self, name: str, function: Callable[..., Any], tensors: list[Tensor]) -> None:
        self._name, self._number, self.is_verified = name, 0, False
        recorder, parameters = _Recorder(), []
        twins: dict[Aliases, Aliases] = {}
        storages: dict[Any, int] = {}
        for tensor in tensors:
            actual = tensor._shard.aliases
            twin = Aliases(actual.lane, storages.setdefault(actual.storage, new_number()))
            parameters.append(Shard(tensor._shard.meta, actual.lane, twins.setdefault(actual, twin)))
        recorder.made.update(parameters)
        recorder.own.update(shard.ref for shard in parameters)
        try:
            with setting("block", recorder):
                results, self.build = split(function([wrap(shard) for shard in parameters]), Tensor)
                _refuse_grad(name, results)
                self._finish(recorder, parameters, results)
        finally:
            recorder.discard(sites.here())

    def _finish(self, recorder: _Recorder, parameters: list[Shard], results: list[Tensor]) -> None:
        self._parameters = tuple(shard.ref for shard in parameters)
        if barred := {id(one): why for one in results if (why := one._shard.aliases.no_read)}:
            raise misuse(f"the result of {self._name}", results, {}, barred)
        returned = [Shard(one._shard.meta, one._shard.aliases.lane, one._shard.aliases) for one in results]
        for tensor, shard in zip(results, returned, strict=True):
            lane = shard.aliases.lane
            lane.engine.issue(kinds.ALIAS, lane, 0, [tensor._shard], [shard], (), None)
        # Whose storage each result shares: a parameter's, by index; a captured tensor's; or, by a new key, nobody's.
        owners: dict[Aliases, Any] = {shard.aliases: shard.aliases for shard in recorder.captured.values()}
        owners.update((shard.aliases, index) for index, shard in enumerate(parameters))
        self._results = [(one.meta, one.aliases.lane, owners.setdefault(one.aliases, object())) for one in returned]
        self._captured, self._kept, self._lanes = list(recorder.captured.values()), recorder.kept, recorder.lanes
        own = recorder.own.difference(self._parameters)
        body: list[Command] = []
        for command in list(recorder.commands):
            if command[0] == kinds.FREE:
                command = (*command[:4], [ref for ref in command[4] if ref in own], *command[5:])
            if command[0] != kinds.FORGET and (command[0] != kinds.FREE or command[4]):
                body.append(command)
        handovers = [bool(command[2]) for command in body if command[0] == kinds.HANDOVER]
        if handovers.count(True) > handovers.count(False):
            raise RuntimeError(f"{self._name} leaves a borrow open. A compiled function must drop those that it makes.")
        self._written = {ref[1] for command in body for ref in command[6]}
        outside = [shard for shard in (*parameters, *self._captured) if shard.ref[1] in self._written]
        whole = _all_or_nothing(body, list(self._lanes), returned, outside)
        self.recording = Recording(self._parameters, tuple(shard.ref for shard in returned), whole)

    def outline(self) -> list[tuple[Any, int]]:
        """Return what each command does, free of the names of this one run, and its site."""
        names = {ref: index for index, ref in enumerate(self._parameters)}
        lines = []
        for kind, lane, _, site, inputs, outputs, _, detail in self.recording.commands:
            if kind != kinds.FREE:
                for ref in outputs:
                    names.setdefault(ref, len(names))
                if kind == kinds.OP:
                    detail = (kinds.load_recipe(detail[0]), repr(detail[1]))
                elif kind == kinds.CALL:
                    detail = detail._replace(groups=[group[1:] for group in detail.groups])
                lines.append(((kind, lane, [names.get(ref, ref) for ref in inputs], detail), site))
        return lines

    def replay(self, tensors: list[Tensor]) -> Any:
        if not self._lanes:
            return self.build([])
        shards = [tensor._shard for tensor in tensors]
        used = zip([*shards, *self._captured], [*self._parameters, *(s.ref for s in self._captured)], strict=True)
        for shard, recorded in used:
            aliases, is_written = shard.aliases, recorded[1] in self._written
            if why := aliases.no_read or (is_written and aliases.no_write):
                tensor = wrap(shard)
                problems: Problems = {id(tensor): why}
                raise misuse(self._name, [tensor], {}, problems)
            if is_written:
                aliases.constant = None
        lane = next(iter(self._lanes.values()))
        engine: Engine = lane.engine
        if not self._number:
            self._number = new_number()
            engine.queue.append((kinds.DEFINE, lane.id, self._number, 0, (), (), (), self.recording))
            weakref.finalize(self, engine.forget, lane, self._number)
        fresh: dict[Any, Aliases] = {}
        outputs = []
        for meta, where, owner in self._results:
            known = (
                shards[owner].aliases if type(owner) is int else owner if type(owner) is Aliases else fresh.get(owner)
            )
            outputs.append(Shard(meta, where, known))
            fresh[owner] = outputs[-1].aliases
        engine.room -= len(self.recording.commands)
        engine.issue(kinds.REPLAY, lane, sites.here(), shards, outputs, (), self._number)
        return self.build([wrap(shard) for shard in outputs])


def _all_or_nothing(
    body: list[Command], lanes: list[kinds.LaneId], results: list[Shard], mutated: list[Shard]
) -> tuple[Command, ...]:
    """Make any failure fail all results and all that is mutated, and free whatever else the body has made.

    Each lane gets a token that all its commands count as mutated. At the end, the lanes merge their tokens.
    """
    tokens: dict[kinds.LaneId, Ref] = {lane: (number := new_number(), number) for lane in lanes}
    commands: list[Command] = [(kinds.CALL, lane, 0, 0, (), [ref], (), _MAKE_TOKEN) for lane, ref in tokens.items()]
    homes = {ref: lane for lane, ref in tokens.items()}  # Of all that is alive.
    for kind, lane, number, site, inputs, outputs, writes, detail in body:
        home = detail.target if kind == kinds.SEND else detail if kind == kinds.HANDOVER else lane
        homes.update(dict.fromkeys(outputs, home))
        for ref in inputs if kind == kinds.FREE else ():
            homes.pop(ref, None)
        writes = [*writes, tokens[home]] if home in tokens and kind != kinds.FREE else writes
        commands.append((kind, lane, number, site, inputs, outputs, writes, detail))
    pairs = [(lane, lanes[0]) for lane in lanes[1:]] + [(lanes[0], lane) for lane in lanes[1:]]
    for source, target in pairs:
        commands.append(
            (kinds.SEND, source, 0, 0, [tokens[source]], (), [tokens[target]], Transfer(None, target, _TOKEN))
        )
    returned = {shard.ref for shard in results}
    for lane, token in tokens.items():
        outputs = [shard.ref for shard in results if shard.aliases.lane.id == lane]
        writes = [shard.ref for shard in mutated if shard.aliases.lane.id == lane]
        commands.append((kinds.ALIAS, lane, 0, 0, [token, *outputs], outputs, writes, None))
        left = [ref for ref, home in homes.items() if home == lane and ref not in returned]
        commands.append((kinds.FREE, lane, 0, 0, left, (), (), None))
    return tuple(commands)


def _signature(leaves: list[Any], structure: Any, tensors: list[Tensor]) -> Any:
    storages = [tensor._shard.aliases.storage for tensor in tensors]
    shards = [(one._shard.meta, one._shard.aliases.lane, storages.index(one._shard.aliases.storage)) for one in tensors]
    others = [None if isinstance(leaf, Tensor) else (type(leaf), _hashable(leaf)) for leaf in leaves]
    modes = (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled(),
    )
    return private.hashable(structure), tuple(shards), tuple(others), active.mesh, active.stream, modes


def _hashable(value: Any) -> Any:
    return value if isinstance(value, Hashable) else Packer(value).data


def compile(fn: Callable[..., Any] | None = None, verify: bool = True) -> Any:
    """Record a function's commands once per signature, and then replay them without running its Python.

    Args:
        verify: Record again at the first reuse, and raise if the commands differ.
    """
    if fn is None:
        return functools.partial(compile, verify=verify)
    programs: dict[Any, _Program] = {}
    name = getattr(fn, "__qualname__", repr(fn))

    @functools.wraps(fn)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if active.block:
            return fn(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if local := {id(one): ("LOCAL_TENSOR", 0) for one in leaves if type(one) is torch.Tensor}:
            raise misuse(name, args, kwargs, local)
        _refuse_grad(name, tensors)

        def run(parameters: list[Tensor]) -> Any:
            given = iter(parameters)
            args, kwargs = tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)
            return fn(*args, **kwargs)

        key = _signature(leaves, structure, tensors)
        program = programs.get(key)
        if program is None:
            if len(programs) >= _MOST_RECORDINGS:
                del programs[next(iter(programs))]
            program = programs[key] = _Program(name, run, tensors)
        elif verify and not program.is_verified:
            _compare(name, program.outline(), _Program(name, run, tensors).outline())
            program.is_verified = True
        return program.replay(tensors)

    return compiled


def _compare(name: str, first: list[tuple[Any, int]], second: list[tuple[Any, int]]) -> None:
    for (one, one_site), (other, other_site) in zip([*first, (None, 0)], [*second, (None, 0)], strict=False):
        if one != other:
            raise RuntimeError(
                f"The second run of {name} diverges from the first, so it cannot be replayed. Pass what changes as an "
                f"argument.\nThe first run was at:\n{sites.text(one_site)}The second was at:\n{sites.text(other_site)}"
            )
