"""What a controller has issued, and the file that keeps it."""

from __future__ import annotations

import os
import pickle
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from monarch_hpc.keywords import aliases
from monarch_hpc.shape import Slice
from monarch_hpc.tensor import commands

_MAGIC, _VERSION = b"monarch-hpc command history\n", 1
_HEADER = struct.Struct("<IQI")  # The version, and the length and checksum of the pickle.


class Origin(NamedTuple):
    """The user's code behind a command."""

    line: str  # As "file:number source". For an op of a backward pass, that of its forward op.
    frames: tuple[tuple[str, int, str], ...]  # File, line and function, the innermost last.


class Command(NamedTuple):
    timestamp: int  # When it was issued, in nanoseconds.
    ranks: Slice
    msg: Any  # One of `messages`.
    origin: Origin
    label: str  # From `set_meta`.
    raw: commands.Command  # As the workers get it.


@dataclass
class CommandHistory:
    hosts: int
    gpus: int
    commands: list[Command]

    @property
    def world_size(self) -> int:
        return self.hosts * self.gpus

    def save(self, path: str | os.PathLike[str]) -> None:
        body = pickle.dumps(self, 5)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(_MAGIC + _HEADER.pack(_VERSION, len(body), zlib.crc32(body)) + body)

    @staticmethod
    @aliases(path="filename")
    def load(filename: str | os.PathLike[str]) -> CommandHistory:
        """Read a history. It is a pickle, which can run code, so load only what you trust."""
        data, start = Path(filename).read_bytes(), len(_MAGIC) + _HEADER.size
        advice = 'Record one with Simulator(..., simulate_mode="command_history").'
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise ValueError(f"{filename} is no command history. {advice}")
        if len(data) < start:
            raise ValueError(f"{filename} is cut short, at {len(data)} bytes. {advice}")
        version, length, checksum = _HEADER.unpack_from(data, len(_MAGIC))
        if version != _VERSION:
            raise ValueError(f"{filename} has format version {version}, and this reads {_VERSION}. {advice}")
        if len(data) < start + length:
            raise ValueError(f"{filename} is cut short, at {len(data):,} of {start + length:,} bytes. {advice}")
        if zlib.crc32(data[start:]) != checksum:
            raise ValueError(f"{filename} is damaged: its checksum is wrong. {advice}")
        return pickle.loads(data[start:])
