"""Blocks of commands: `coalescing` sends them together, and a `Program` sends them again and again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from monarch_hpc.tensor import commands as kinds
from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active, setting
from monarch_hpc.tensor.commands import Command, Recording, Ref, Spec, Transfer
from monarch_hpc.tensor.engine.checks import misuse
from monarch_hpc.tensor.engine.client import Block
from monarch_hpc.tensor.engine.shards import Aliases, MeshStream, Shard, aliases_of, new_number, shard_of
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.values.tensor import Tensor, wrap

_TOKEN = Spec((0,), (1,), 0, torch.uint8, "cpu", 0)
_MAKE_TOKEN = kinds.Call("compile", Packer((torch.empty, (0,), {"dtype": torch.uint8})).data, specs=(_TOKEN,))


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Hold commands, and send them as one batch at the end of the outermost block. An exception discards them."""
    if active.block:
        yield
        return
    block = Block()
    try:
        with setting("block", block):
            yield
        block.send()
    except BaseException:
        block.discard(call_sites.here())
        raise


class Recorder(Block):
    def __init__(self) -> None:
        super().__init__()
        self.own: set[Ref] = set()
        self.captured: dict[Ref, Shard] = {}
        self.mesh_streams: dict[kinds.MeshStreamId, MeshStream] = {}

    def add(self, command: Command, mesh_stream: MeshStream, inputs: Sequence[Shard], outputs: Sequence[Shard]) -> None:
        super().add(command, mesh_stream, inputs, outputs)
        self.mesh_streams.update((shard.aliases.mesh_stream.id, shard.aliases.mesh_stream) for shard in outputs)
        self.mesh_streams[mesh_stream.id] = mesh_stream
        self.captured.update((shard.ref, shard) for shard in inputs if shard.ref not in self.own)
        self.own.update(shard.ref for shard in outputs)


class Program:
    """The commands of one run of a function, which can run again on other parameters."""

    def __init__(self, name: str, recorder: Recorder, parameters: list[Shard], results: list[Tensor]) -> None:
        self._name, self._number = name, 0
        self._parameters = tuple(shard.ref for shard in parameters)
        if barred := {id(one): why for one in results if (why := aliases_of(one).no_read)}:
            raise misuse(f"the result of {self._name}", results, {}, barred)
        returned = [Shard(shard_of(one).meta, aliases_of(one).mesh_stream, aliases_of(one)) for one in results]
        for tensor, shard in zip(results, returned, strict=True):
            mesh_stream = shard.aliases.mesh_stream
            mesh_stream.engine.issue(kinds.ALIAS, mesh_stream, 0, [shard_of(tensor)], [shard], (), None)
        # Whose storage each result shares: a parameter's, by index; a captured tensor's; or, by a new key, nobody's.
        owners: dict[Aliases, Any] = {shard.aliases: shard.aliases for shard in recorder.captured.values()}
        owners.update((shard.aliases, index) for index, shard in enumerate(parameters))
        self._results = [(s.meta, s.aliases.mesh_stream, owners.setdefault(s.aliases, object())) for s in returned]
        given, own = set(self._parameters), recorder.own
        self.captured = [shard for shard in recorder.captured.values() if shard.ref not in given]
        self._kept, self._mesh_streams, self._draws = recorder.kept, recorder.mesh_streams, recorder.draws
        body: list[Command] = []
        for command in list(recorder.commands):
            if command[0] == kinds.FREE:
                command = (*command[:4], [ref for ref in command[4] if ref in own], *command[5:])
            if command[0] != kinds.FORGET and (command[0] != kinds.FREE or command[4]):
                body.append(command)
        handovers = [bool(command[2]) for command in body if command[0] == kinds.HANDOVER]
        if handovers.count(True) > handovers.count(False):
            raise RuntimeError(f"{self._name} leaves a borrow open. A compiled function must drop those that it makes.")
        self._used = set(recorder.captured)
        self._written = {ref[1] for command in body for ref in command[6]}
        outside = [shard for shard in (*parameters, *self.captured) if shard.ref[1] in self._written]
        whole = _all_or_nothing(body, list(self._mesh_streams), returned, outside)
        self.recording = Recording(self._parameters, tuple(shard.ref for shard in returned), whole)

    def outline(self) -> list[tuple[Any, int]]:
        """Return what each command does, free of the names of this one run, and its site."""
        names = {ref: index for index, ref in enumerate(self._parameters)}
        lines = []
        for kind, mesh_stream, _, site, inputs, outputs, _, detail in self.recording.commands:
            if kind != kinds.FREE:
                for ref in outputs:
                    names.setdefault(ref, len(names))
                if kind == kinds.OP:
                    detail = (kinds.load_recipe(detail[0]), repr(detail[1]))
                elif kind == kinds.CALL:
                    detail = detail._replace(groups=[group[1:] for group in detail.groups])
                lines.append(((kind, mesh_stream, [names.get(ref, ref) for ref in inputs], detail), site))
        return lines

    def replay(self, shards: list[Shard]) -> list[Tensor]:
        used = zip([*shards, *self.captured], [*self._parameters, *(s.ref for s in self.captured)], strict=True)
        read, written = [], []
        for shard, recorded in used:
            if recorded not in self._used:
                continue
            aliases = shard.aliases
            if why := aliases.no_read or (recorded[1] in self._written and aliases.no_write):
                tensor = wrap(shard)
                raise misuse(self._name, [tensor], {}, {id(tensor): why})
            aliases.constant = None
            read.append(shard)
            if recorded[1] in self._written:
                written.append(shard)
        mesh_stream = next(iter(self._mesh_streams.values()))
        engine = mesh_stream.engine
        if not self._number:
            engine.queue.append((kinds.DEFINE, mesh_stream.id, number := new_number(), 0, (), (), (), self.recording))
            weakref.finalize(self, engine.forget, mesh_stream, number)
            self._number = number
        if engine.mirrors:
            engine.mirrors.before(read, written)
        for draw in self._draws:
            engine.generators.before(*draw)
        fresh: dict[Any, Aliases] = {}
        outputs = []
        for meta, where, owner in self._results:
            known = shards[owner].aliases if type(owner) is int else owner
            outputs.append(Shard(meta, where, known if type(known) is Aliases else fresh.get(owner)))
            fresh[owner] = outputs[-1].aliases
        engine.room -= len(self.recording.commands)
        mesh_stream.issue(kinds.REPLAY, shards, outputs, (), self._number)
        if engine.mirrors:
            engine.mirrors.after(written)
        return list(map(wrap, outputs))


def _all_or_nothing(
    body: list[Command], streams: list[kinds.MeshStreamId], results: list[Shard], mutated: list[Shard]
) -> tuple[Command, ...]:
    """Make any failure fail all results and all that is mutated, and free whatever else the body has made.

    Each mesh stream gets a token that all its commands count as mutated. At the end, the tokens are merged.
    """
    tokens: dict[kinds.MeshStreamId, Ref] = {stream: (number := new_number(), number) for stream in streams}
    commands: list[Command] = [(kinds.CALL, stream, 0, 0, (), [ref], (), _MAKE_TOKEN) for stream, ref in tokens.items()]
    homes = {ref: stream for stream, ref in tokens.items()}  # Of all that is alive.
    for kind, stream, number, site, inputs, outputs, writes, detail in body:
        home = detail.target if kind == kinds.SEND else detail if kind == kinds.HANDOVER else stream
        homes.update(dict.fromkeys(outputs, home))
        for ref in inputs if kind == kinds.FREE else ():
            homes.pop(ref, None)
        writes = [*writes, tokens[home]] if home in tokens and kind != kinds.FREE else writes
        commands.append((kind, stream, number, site, inputs, outputs, writes, detail))
    pairs = [(stream, streams[0]) for stream in streams[1:]] + [(streams[0], stream) for stream in streams[1:]]
    for source, target in pairs:
        transfer = Transfer(None, target, _TOKEN)
        commands.append((kinds.SEND, source, 0, 0, [tokens[source]], (), [tokens[target]], transfer))
    returned = {shard.ref for shard in results}
    for stream, token in tokens.items():
        outputs = [shard.ref for shard in results if shard.aliases.mesh_stream.id == stream]
        writes = [shard.ref for shard in mutated if shard.aliases.mesh_stream.id == stream]
        commands.append((kinds.ALIAS, stream, 0, 0, [token, *outputs], outputs, writes, None))
        left = [ref for ref, home in homes.items() if home == stream and ref not in returned]
        commands.append((kinds.FREE, stream, 0, 0, left, (), (), None))
    return tuple(commands)
