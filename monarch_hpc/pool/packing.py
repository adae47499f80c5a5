"""Takes a snapshot of a task's function and arguments. Large parts that several tasks share are kept once."""

from __future__ import annotations

import functools
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from types import FunctionType
from typing import Any

from monarch_hpc.extension import encoding
from monarch_hpc.extension.encoding import ATOMS
from monarch_hpc.pool.messages import LARGE, Wire, reference

_REMEMBERED = 256  # Functions, and preludes.
_SAMPLES = 256


class Blob:
    """Bytes that go to a host once, and stay there for as long as this lives."""

    def __init__(self, number: int, data: bytes, source: object) -> None:
        self.number, self.data = number, data
        self.source = source  # The string that it encodes, if any.
        self.uses = 0  # How often it has been packed or sent.


class Packed:
    __slots__ = ("blobs", "size", "wire")

    def __init__(self, wire: Wire, blobs: list[Blob], size: int) -> None:
        """`size` counts the bytes that were new, and so are kept for this value alone."""
        self.wire, self.blobs, self.size = wire, blobs, size


class _Constant:
    def __init__(self, index: int) -> None:
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return reference, (self._index,)


class _TaskPickler(encoding.Pickler):
    least_buffer = LARGE

    def __init__(self) -> None:
        super().__init__(encoding.ANYONE, True)
        self.futures: list[Future[Any]] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Future):
            self.futures.append(value)
            return reference, (-len(self.futures),)
        return super().reducer_override(value)


def _is_large_atom(value: Any) -> bool:
    return (type(value) is bytes or type(value) is str) and len(value) >= LARGE


def _is_steady(function: Any) -> bool:
    """Say whether a function's own pickle is the same each time."""
    if isinstance(function, type) or encoding.is_importable(function):
        return True
    if type(function) is not FunctionType or function.__closure__ or vars(function):
        return False
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return bool(encoding.namespace_of(function)) and ATOMS.issuperset(map(type, defaults))


def _named(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {f"The argument {name}": value for name, value in [*enumerate(args, 1), *kwargs.items()]}


class TaskPacker:
    """Any thread may use it. `on_release` hears the number of each blob that is needed no more, from a finalizer."""

    def __init__(self, on_release: Callable[[int], object]) -> None:
        self._on_release, self._numbers = on_release, itertools.count()
        self._blobs: weakref.WeakValueDictionary[object, Blob] = weakref.WeakValueDictionary()
        self._recent: deque[list[Blob]] = deque(maxlen=2)  # The next task may come only when these have ended.
        self._shared: list[Any] = []  # The latest arguments, if their pickle was large.
        self._functions: dict[int, tuple[Any, encoding.Prelude | None, Packed]] = {}  # By id.
        self._preludes: dict[encoding.Wanted, tuple[encoding.Prelude, Packed]] = {}

    def clear(self) -> None:
        for cache in (self._recent, self._shared, self._functions, self._preludes):
            cache.clear()

    def function(self, function: Any) -> tuple[Packed, list[Future[Any]]]:
        if (known := self._functions.get(id(function))) and (known[1] is None or known[1].is_current()):
            return known[2], []
        packed, futures, prelude = self._pack(function, lambda: {"The function": function})
        if _is_steady(function):
            _remember(self._functions, id(function), (function, prelude, packed))
        return packed, futures

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Packed | list[Any], list[Future[Any]]]:
        """Return them, and the futures among them."""
        if not kwargs:
            for value in args:
                if (kind := type(value)) not in ATOMS or ((kind is str or kind is bytes) and len(value) >= LARGE):
                    break
            else:
                return list(args), []
        constants: list[tuple[Blob, int]] = []

        def stand_in(value: Any) -> Any:
            if not _is_large_atom(value):
                return value
            constants.append(self._constant(value))
            return _Constant(len(constants) - 1)

        # What the last task had too goes first, so that the pickles of both begin alike.
        values = [*args, *kwargs.values()]
        shared = [value for value in values if not _is_large_atom(value) and any(value is one for one in self._shared)]
        call = shared, tuple(map(stand_in, args)), {name: stand_in(value) for name, value in kwargs.items()}
        packed, futures, _ = self._pack(call, functools.partial(_named, args, kwargs), constants)
        self._shared = [value for value in values if type(value) not in ATOMS] if len(packed.wire[1]) > 1 else []
        return packed, futures

    def result(self, value: Any) -> Packed:
        """Pack what a task has waited for."""
        if _is_large_atom(value):
            return self._pack(_Constant(0), None, [self._constant(value)])[0]
        return self._pack(value, lambda: {"The result of a future among the arguments": value})[0]

    def _pack(
        self, value: Any, roots: Any, constants: Iterable[tuple[Blob, int]] = ()
    ) -> tuple[Packed, list[Future[Any]], encoding.Prelude | None]:
        pickler = _TaskPickler()
        data, wanted = pickler.dumps_alone(value, roots)
        prelude, before = self._prelude(wanted) if wanted else (None, None)
        packed = self._packed(data, pickler.buffers, before, list(constants))
        if packed.blobs:
            self._recent.append(packed.blobs)
        return packed, pickler.futures, prelude

    def _prelude(self, wanted: encoding.Wanted) -> tuple[encoding.Prelude, Packed]:
        if (known := self._preludes.get(wanted)) and known[0].is_current():
            return known
        prelude = encoding.Prelude(wanted, LARGE)
        known = prelude, self._packed(prelude.data, prelude.buffers, None, [])
        prelude.data, prelude.buffers = b"", []
        _remember(self._preludes, wanted, known)
        return known

    def _packed(
        self, data: bytes, buffers: list[pickle.PickleBuffer], prelude: Packed | None, constants: list[tuple[Blob, int]]
    ) -> Packed:
        before = prelude.wire if prelude else None
        if len(data) < LARGE and not buffers and not constants:
            return Packed((before, (data,), (), ()), prelude.blobs if prelude else [], len(data))
        # The pieces halve in size. So two pickles that differ only near their ends share nearly all, in few blobs.
        pieces, rest = [], memoryview(data)
        while len(rest) >= LARGE:
            pieces.append(self._blob(rest[: (size := 1 << len(rest).bit_length() - 1)]))
            rest = rest[size:]
        beside = [self._blob(buffer.raw()) for buffer in buffers]
        wire: Wire = (
            before,
            (*(blob.number for blob, _ in pieces), bytes(rest)),
            tuple(blob.number for blob, _ in beside),
            tuple((blob.number, type(blob.source) is str) for blob, _ in constants),
        )
        found = [*pieces, *beside, *constants]
        for blob, _ in found:
            blob.uses += 1
        blobs = [*(blob for blob, _ in found), *(prelude.blobs if prelude else ())]
        return Packed(wire, blobs, len(rest) + sum(new for _, new in found))

    def _blob(self, view: memoryview) -> tuple[Blob, int]:
        """Return the blob with these bytes, and their number if it is new."""
        key = len(view), bytes(view[:: len(view) // _SAMPLES | 1])
        if (blob := self._blobs.get(key)) and blob.data.startswith(view):  # That is `memcmp`, which `==` is not.
            return blob, 0
        return self._new(key, bytes(view), None), len(view)

    def _constant(self, value: bytes | str) -> tuple[Blob, int]:
        if blob := self._blobs.get(id(value)):
            return blob, 0
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return self._new(id(value), data, value), len(data)

    def _new(self, key: object, data: bytes, source: object) -> Blob:
        blob = self._blobs[key] = Blob(next(self._numbers), data, source)
        weakref.finalize(blob, self._on_release, blob.number).atexit = False
        return blob


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _REMEMBERED:
        cache.clear()
    cache[key] = value
