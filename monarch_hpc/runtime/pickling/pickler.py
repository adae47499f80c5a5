"""A value as bytes, such that the script's code behaves in the receiver as it does in a module.

No process but the controller runs the script. So a value's pickle only names the script's classes and top-level
functions, and a pickle of their *definitions* goes ahead of it, with the globals that they use. A receiver merges
those into its one `__main__`.

Definitions are left out where the receiver is known to have them, and whenever a proc merely passes on what the
controller has defined. A receiver that lacks one after all asks the controller.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from monarch_hpc.runtime.pickling import base, definitions, exceptions, functions, namespaces, reducers
from monarch_hpc.runtime.pickling.namespaces import ABSENT, Class, Mark, Namespace, process

_PLAIN, _WITH_DEFINITIONS = pickle.PROTO[0], b"D"
IN_BAND = 1 << 18  # Buffers past this total travel beside the pickle.
_LARGEST_REMEMBERED = 1 << 16
Roots = Callable[[], Mapping[str, Any]]
Wanted = tuple[tuple[type, ...], tuple[tuple[Namespace, tuple[str, ...]], ...]]  # Classes, and the names of globals.


@dataclass
class Audience:
    """What a sender knows of those who will load a pickle."""

    is_controller: bool = False
    is_new: bool = False  # They are being spawned, and start from the sender's globals.
    # For the classes that they have got, the marks of all names that went along. None if this is not kept.
    has: dict[type, list[tuple[Mapping[str, Any], str, Mark]]] | None = field(default=None, repr=False)


ANYONE, CONTROLLER, NEW = Audience(), Audience(is_controller=True), Audience(is_new=True)


class Global:
    """Loads as the value of a global."""

    def __init__(self, namespace: Namespace, name: str) -> None:
        self.namespace, self.name = namespace, name


class Pickler(base.BasePickler):
    """Pickles one value. With `out_of_band`, its large buffers are left in `buffers`."""

    strict: Any = base.PickleAgain
    least_buffer = 1  # Smaller ones always stay in the pickle.
    with_chains = True

    def __init__(self, audience: Audience = ANYONE, out_of_band: bool | Buffers = False) -> None:
        self._file, self._audience = _Pieces(), audience
        self._buffers = Buffers(self.least_buffer) if out_of_band is True else out_of_band or None
        super().__init__(self._file, self._buffers)
        self._classes: list[type] = []
        self._globals: dict[Namespace, list[str]] = {}

    @property
    def buffers(self) -> list[pickle.PickleBuffer]:
        return self._buffers.found if self._buffers else []

    def dumps(self, value: Any, roots: Roots | None = None) -> bytes:
        """`roots` gives the parts of the value by the names that an error should call them."""
        return b"".join(self.dump_pieces(value, roots))

    def dump_pieces(self, value: Any, roots: Roots | None = None) -> list[Any]:
        """Like `dumps`, in pieces that may be parts of the value itself."""
        self._dump_value(value, roots)
        pieces: list[Any] = self._file
        if len(pieces) > 1:
            pieces = [piece.raw() if type(piece) is pickle.PickleBuffer else piece for piece in pieces]
        return [_WITH_DEFINITIONS, self._dump_definitions(), *pieces] if self._classes or self._globals else pieces

    def dumps_alone(self, value: Any, roots: Roots | None = None) -> tuple[bytes, Wanted | None]:
        """Like `dumps`, without the definitions. Also return what a `Prelude` must bring, if anything."""
        self._dump_value(value, roots)
        wanted = tuple(self._classes), tuple((namespace, tuple(names)) for namespace, names in self._globals.items())
        return b"".join(self._file), wanted if any(wanted) else None

    def _dump_value(self, value: Any, roots: Roots | None) -> None:
        try:
            self.dump(value)
        except base.PickleAgain:
            raise
        except Exception as error:
            if len(error.args) == 1 and type(error.args[0]) is str and self.last is not None:
                error.args = (self.explain(error, roots() if roots else {"The value": value}),)
            raise

    def _dump_definitions(self) -> bytes:
        file, audience, buffers = io.BytesIO(), self._audience, self._buffers and Buffers()
        pickler = definitions.Definitions(file, buffers, not audience.is_controller, self.strict)
        pickler.dump([self._classes, *(pickler.globals_named(*wanted) for wanted in self._globals.items())])
        if self._buffers and buffers:
            self._buffers.found[:0] = buffers.found
        if audience.has is not None and self._classes:
            marks = [(one.holder.names, one.name, one.mark) for one in pickler.bindings.values() if one.mark]
            audience.has.update({kind: marks for kind in pickler.classes if process.classes[kind].is_named})
        return file.getvalue()

    def _want(self, namespace: Namespace, names: list[str]) -> None:
        names = [name for name in names if name in namespace.values]
        if names and not self._audience.is_controller:
            self._globals.setdefault(namespace, []).extend(names)

    def _must_carry(self, holder: namespaces.Holder) -> bool:
        script = process.script
        if script is None:
            return not (holder.is_home and self._audience.is_controller)
        return self._audience.is_new or holder.place[0] != script.place[0]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Global:
            if self._must_carry(value.namespace):
                self._want(value.namespace, [value.name])
            return Namespace.lookup, (value.namespace, value.name)
        if kind is reducers.CachedFunction and (named := self._by_name(value)):
            return named
        return base.BasePickler.reducer_override(self, value)

    def _by_name(self, function: Any) -> Any:
        place = base.global_of(function)
        if place and place[1] == function.__qualname__ and place[0].has_from_home(place[1]):
            return self.reducer_override(Global(*place))
        return None

    def _reduce_function(self, function: FunctionType) -> Any:
        return self._by_name(function) or super()._reduce_function(function)

    def _globals_for(self, function: FunctionType, namespace: Namespace) -> Any:
        self._want(namespace, functions.names_for(function))
        return ()

    def _globals_of_module(self, namespace: Namespace) -> Any:
        self._want(namespace, functions.all_globals(namespace.values))
        return ()

    def _reduce_class(self, kind: type, known: Class) -> Any:
        marks = self._audience.has and self._audience.has.get(kind)
        is_there = marks and all(mark.is_sure and mark.matches(names.get(name, ABSENT)) for names, name, mark in marks)
        if not is_there and (not known.is_named or self._must_carry(known)):
            self._classes.append(kind)
        return super()._reduce_class(kind, known)

    def _reduce_exception(self, error: BaseException) -> Any:
        chain = None
        if self.with_chains and (error.__cause__ is not None or error.__context__ is not None):
            chain = loads, exceptions.chain_of(error, self._dumps_link)
        return exceptions.reduce_exception(error, chain, base.sendable)

    def _dumps_link(self, error: BaseException) -> bytes:
        pickler = Pickler(CONTROLLER if self._audience.is_controller else ANYONE)
        pickler.with_chains = False
        return pickler.dumps(error)


class _Pieces(list[Any]):
    """A file that copies nothing."""

    write = list.append


class Buffers:
    """Chooses the buffers that travel beside a pickle."""

    def __init__(self, least: int = 1) -> None:
        self.found: list[pickle.PickleBuffer] = []
        self._total, self._least = 0, least

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        """Say whether it stays in the pickle."""
        self._total += (size := buffer.raw().nbytes)
        if self._total <= IN_BAND or size < self._least:
            return True
        self.found.append(buffer)
        return False


class Prelude:
    """Definitions that are pickled apart, and so serve many values while the script leaves them as they are."""

    def __init__(self, wanted: Wanted, least_buffer: int) -> None:
        file, buffers = io.BytesIO(), Buffers(least_buffer)
        pickler = definitions.Definitions(file, buffers, True, base.PickleAgain)
        pickler.dump([list(wanted[0]), *(pickler.globals_named(*names) for names in wanted[1])])
        self.data, self.buffers = file.getvalue(), buffers.found
        holders = {*(holder for holder, _ in pickler.bindings), *(namespace for namespace, _ in wanted[1])}
        self._sizes = [(holder.names, len(holder.names)) for holder in holders]  # A missing name may be defined later.
        self._values = [(holder.names, name, holder.names.get(name, ABSENT)) for holder, name in pickler.bindings]
        changeable = [one.value for one in pickler.bindings.values() if one.may_change]
        self._checksums = [(value, base.checksum(value)) for value in changeable]

    def is_current(self) -> bool:
        for names, size in self._sizes:
            if len(names) != size:
                return False
        for names, name, value in self._values:
            if names.get(name, ABSENT) is not value:
                return False
        return not self._checksums or all(base.checksum(value) == known for value, known in self._checksums)

    @staticmethod
    def load(data: bytes, buffers: Iterator[Any]) -> None:
        """Give each name the value that it had, even if a later one has come first."""
        process.goes_back, process.latest_definitions = True, (b"", [])
        definitions.load(io.BytesIO(data), buffers)


def open_value(data: bytes | memoryview, buffers: Iterator[Any] | None = None) -> io.BytesIO:
    """Load any definitions, and return a file at the pickle of the value."""
    file = io.BytesIO(data)
    if data[:1] == _WITH_DEFINITIONS:
        latest, _ = process.latest_definitions
        if latest and data[: len(latest)] == latest:  # Loading them again would change nothing.
            file.seek(len(latest))
            return file
        process.latest_definitions, left = (b"", []), operator.length_hint(buffers)
        file.seek(len(_WITH_DEFINITIONS))
        classes = definitions.load(file, buffers)
        if file.tell() <= _LARGEST_REMEMBERED and left == operator.length_hint(buffers) and not process.goes_back:
            process.latest_definitions = bytes(data[: file.tell()]), classes
    return file


def loads(data: bytes | memoryview, buffers: Iterator[Any] | None = None) -> Any:
    if data[0] == _PLAIN:
        return pickle.loads(data, buffers=buffers)
    return pickle.load(open_value(data, buffers), buffers=buffers)
