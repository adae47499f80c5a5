"""Loads a worker's functions and arguments. Each task gets its own copy of all that it could change."""

from __future__ import annotations

import dis
import functools
import io
import mmap
import os
import pickle
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from monarch_hpc.extension import encoding
from monarch_hpc.pool.messages import MAPPED, Order, Wire, reference


class _Loader(pickle.Unpickler):
    referred: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.referred.__getitem__ if found is reference else found


@functools.lru_cache(256)
def _sets_cells(code: CodeType) -> bool:
    nested = (constant for constant in code.co_consts if type(constant) is CodeType)
    return any(op.opname == "STORE_DEREF" for op in dis.get_instructions(code)) or any(map(_sets_cells, nested))


def _has_no_state(function: Any) -> bool:
    if type(function) is BuiltinFunctionType:
        return isinstance(function.__self__, ModuleType)
    if type(function) is not FunctionType:
        return isinstance(function, type)
    if not encoding.ATOMS.issuperset(map(type, encoding.closed_over(function).values())):
        return False
    return not (function.__closure__ and _sets_cells(function.__code__))


class TaskUnpacker:
    def __init__(self, agent_pid: int) -> None:
        self._folder = f"/proc/{agent_pid}/fd"
        self.blobs: dict[int, int] = {}  # The agent's descriptors of those that this batch needs.
        self.own: dict[int, bytes] = {}  # Those that have come with it.
        self._preludes: list[Wire] = []  # Those of the latest task.
        self._function: tuple[Wire | None, Any] = None, None  # The latest, if tasks can share it.
        self._constants: dict[int, bytes | str] = {}  # Those of the latest task that had any.

    def call(self, order: Order) -> Any:
        """Load a task, and run it."""
        wire, arguments, results = order
        known, function = self._function
        if type(arguments) is list and wire is known and len(self._preludes) == bool(wire[0]):
            return function(*arguments)
        values = [wire] if isinstance(arguments, list) else [wire, arguments, *results]
        if (preludes := [value[0] for value in values if value[0]]) != self._preludes:
            self._preludes, self._function, known = [], (None, None), None
            for _, pieces, buffers, _ in preludes:
                encoding.Prelude.load(self._joined(pieces), self._buffers(buffers))
            self._preludes = preludes
        if wire != known:
            self._function, function = (None, None), self.value(wire)
        if wire == known or _has_no_state(function):
            self._function = wire, function
        _, args, kwargs = ((), arguments, {}) if isinstance(arguments, list) else self.value(arguments, results)
        return function(*args, **kwargs)

    def value(self, wire: Wire, results: Sequence[Wire] = ()) -> Any:
        _, pieces, buffers, constants = wire
        if not (constants or results):
            return pickle.loads(self._joined(pieces), buffers=self._buffers(buffers))
        if constants:
            self._constants = {
                blob: self._constants.get(blob) or self._constant(blob, text) for blob, text in constants
            }
        loader = _Loader(io.BytesIO(self._joined(pieces)), buffers=self._buffers(buffers))
        loader.referred = [*(self._constants[blob] for blob, _ in constants), *map(self.value, reversed(results))]
        return loader.load()

    def _read(self, blob: int) -> bytes:
        if blob in self.own:
            return self.own[blob]
        with open(f"{self._folder}/{self.blobs[blob]}", "rb", buffering=0) as file:
            return file.readall()

    def _constant(self, blob: int, is_text: bool) -> bytes | str:
        return self._read(blob).decode(errors="surrogatepass") if is_text else self._read(blob)

    def _joined(self, pieces: tuple[bytes | int, ...]) -> bytes:
        return b"".join([self._read(piece) if isinstance(piece, int) else piece for piece in pieces])

    def _buffers(self, blobs: tuple[int, ...]) -> Iterator[Any]:
        return (bytearray(self.own[blob]) if blob in self.own else self._buffer(blob) for blob in blobs)

    def _buffer(self, blob: int) -> memoryview | bytearray:
        with open(f"{self._folder}/{self.blobs[blob]}", "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) >= MAPPED:
                return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
            file.readinto(buffer := bytearray(size))
            return buffer
