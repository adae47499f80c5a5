"""The pickle that goes ahead of a value: the classes and globals that it needs, as a series of bindings.

A *binding* offers a value for one name of a module or class; `namespaces.py` decides whether the name takes it. The
same object may be in several globals that arrive at different times, as a model is in its optimizer. So wherever the
value of a global occurs, it is pickled as that global's binding, which loads as the receiver's counterpart.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from monarch_hpc.runtime.pickling import base, classes, functions, imported, namespaces, source
from monarch_hpc.runtime.pickling.namespaces import ABSENT, Class, Holder, LazyValue, Mark, Namespace, Stamp, process

_IMMUTABLE = frozenset({int, float, complex, bool, type(None), str, bytes})
_FIRST = _IMMUTABLE | {FunctionType, property, tuple, frozenset}
_EMPTY = ()
_ADVICE = "Make it in the proc: in `bootstrap`, or in the actor's __init__."


def _is_fixed(value: Any) -> bool:
    """Say whether a value has nothing that could be changed in place, and travel with it."""
    kind = type(value)
    return kind in _IMMUTABLE or issubclass(kind, type | ModuleType)


def _is_scripts_function(value: Any) -> bool:
    return type(value) is FunctionType and namespaces.namespace_of(value) is not None


class Binding:
    def __init__(self, holder: Holder, name: str, value: Any) -> None:
        self.holder, self.name, self.value = holder, name, value
        self.arguments: tuple[Any, ...] = ()  # These two are set once it is being pickled.
        self.mark: Mark | None = None

    @property
    def may_change(self) -> bool:
        """Say whether the program may change the value in place. A class's special names are Python's affair."""
        value = self.value.__func__ if type(self.value) in (staticmethod, classmethod) else self.value
        if isinstance(self.holder, Class) and (self.name.endswith("__") or type(value) is property):
            return False
        return not (_is_fixed(value) or (type(value) is FunctionType and not value.__closure__))

    @property
    def title(self) -> str:
        if isinstance(self.holder, Class):
            return f"The class attribute {getattr(self.holder.kind(), '__qualname__', '')}.{self.name}"
        return f"The global {self.name}"


class _Parameter:
    """A leaf of autograd, which stays one object in the receiver while the sender leaves it as it is."""

    def __init__(self, tensor: Any) -> None:
        serials = process.sent_parameters
        if id(tensor) not in serials:
            serials[id(tensor)] = process.new_serial()
            weakref.finalize(tensor, serials.pop, id(tensor)).atexit = False
        self.value, self.key = tensor, (process.id, serials[id(tensor)], base.checksum(tensor))


class Definitions(base.BasePickler):
    """Pickles a list of classes and bindings.

    Args:
        with_globals: False for the process that the script runs in, which has them.
        strict: The errors that fail the message. Any other leaves a `Missing` in the name.
    """

    is_definition = True

    def __init__(self, file: Any, buffer_callback: base.BufferCallback, with_globals: bool, strict: Any) -> None:
        super().__init__(file, buffer_callback)
        self._with_globals, self._strict = with_globals, strict
        self.bindings: dict[tuple[Holder, str], Binding] = {}
        self.classes: list[type] = []
        self._owners: dict[int, tuple[Namespace, str]] = {}  # The first global that holds each object, by id.
        self._indexed: set[Namespace] = set()
        self._served: set[FunctionType] = set()  # Those whose globals are seen to.
        self._parameters: dict[int, _Parameter] = {}
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        self._itself: Any = ABSENT

    def globals_named(self, namespace: Namespace, names: Iterable[str]) -> list[Binding]:
        """Return the bindings of some globals, and of those that the functions among them use.

        Code comes before data, since unpickling an object may run the code.
        """
        if not self._with_globals:
            return []
        self._index(namespace)
        found, wanted = {}, list(names)
        for name in wanted:
            if name not in found and (value := namespace.values.get(name, ABSENT)) is not ABSENT:
                found[name] = self._binding(namespace, name, value)
                wanted += self._names_for(value, namespace)
        ready = [binding for binding in found.values() if not binding.arguments]
        return sorted(ready, key=lambda one: not (_is_fixed(one.value) or type(one.value) is FunctionType))

    def _names_for(self, function: Any, namespace: Namespace) -> list[str]:
        if type(function) is not FunctionType or function.__globals__ is not namespace.values:
            return []
        if function in self._served:
            return []
        self._served.add(function)
        return functions.names_for(function)

    def _index(self, namespace: Namespace) -> None:
        if namespace not in self._indexed:
            self._indexed.add(namespace)
            values = dict(namespace.values)
            names = functions.all_globals(values)[::-1]
            self._owners |= zip(map(id, map(values.get, names)), zip(itertools.repeat(namespace), names), strict=True)

    def _owner_of(self, value: Any) -> tuple[Namespace, str] | None:
        owner = self._owners.get(id(value))
        return owner if owner and not _is_fixed(value) and value is not _EMPTY else None

    def _binding(self, holder: Holder, name: str, value: Any) -> Binding:
        key = holder, name
        return self.bindings.get(key) or self.bindings.setdefault(key, Binding(holder, name, value))

    def _globals_for(self, function: FunctionType, namespace: Namespace) -> Any:
        return self.globals_named(namespace, self._names_for(function, namespace))

    def _globals_of_module(self, namespace: Namespace) -> Any:
        return self.globals_named(namespace, functions.all_globals(namespace.values))

    def persistent_id(self, value: Any) -> Any:
        if value is self._itself:
            self._itself = ABSENT
        elif id(value) in self._owners and (owner := self._owner_of(value)):
            return self._binding(*owner, value)
        elif issubclass(type(value), self._tensor) and value.requires_grad:
            return self._parameters.get(id(value)) or self._parameters.setdefault(id(value), _Parameter(value))
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Binding:
            return self._reduce_binding(value)
        if type(value) is _Parameter:
            self._itself = value.value
            return _same_parameter, (value.value, value.key)
        if classes.has_own_new(value):  # That of a singleton would return the receiver's, whose state would be reset.
            return object.__new__, (type(value),), *value.__reduce_ex__(5)[2:]
        return super().reducer_override(value)

    def _reduce_binding(self, binding: Binding) -> Any:
        holder, name = binding.holder, binding.name
        if not binding.arguments:
            held = binding.value if isinstance(holder, Namespace) else holder.names.get(name, ABSENT)
            value, *measures = self._prepare(binding)
            stamp, binding.mark = holder.stamp(name, held, *measures)
            binding.arguments = (value, holder.kind() if isinstance(holder, Class) else holder, name, tuple(stamp))
        value = binding.arguments[0]
        if self._owner_of(value) == (holder, name):
            if issubclass(type(value), self._tensor) and value.requires_grad:
                parameter = self._parameters.setdefault(id(value), _Parameter(value))
                return _bind, (parameter, *binding.arguments[1:])
            self._itself = value
        return _bind, binding.arguments

    def _prepare(self, binding: Binding) -> tuple[Any, int, int]:
        """Return what to send for a value, and its checksum and size."""
        holder, name, value = binding.holder, binding.name, binding.value
        if type(value) in _IMMUTABLE:
            return value, zlib.crc32(data := pickle.dumps(value, 5)), len(data)
        may_be_imported = not (_is_fixed(value) or _is_scripts_function(value))
        if isinstance(holder, Namespace) and may_be_imported and (origin := source.imported_from(holder, name, value)):
            with contextlib.suppress(Exception):
                contents = imported.contents_of(origin[0], value)
                return LazyValue(imported.adopt, *origin, contents), *base.TrialPickler().measure(contents)
            return LazyValue(imported.adopt, *origin, None), 0, 0
        if maker := _maker_of_generator(holder, name, value):
            return LazyValue(maker), 0, 0
        trial = base.TrialPickler()
        try:
            return value, *trial.measure(value)
        except self._strict:
            raise
        except Exception as error:
            why = trial.explain(error, {binding.title: value})
            if isinstance(holder, Class) and hasattr(type(value), "__get__"):
                raise pickle.PicklingError(why) from None
        if isinstance(holder, Namespace) and callable(value) and (code := source.decorated_definition(holder, name)):
            needs = self.globals_named(holder, set(functions.globals_of(code, holder.values)) - {name})
            return LazyValue(_defined, holder, code, name, needs), 0, 0
        return namespaces.Missing(f"{why}. So it has not come to this process. {_ADVICE}"), 0, 0

    def _reduce_class(self, kind: type, known: Class) -> Any:
        making, attributes, rest = classes.reduce_class(kind, known, self.as_cloudpickle_would(kind))
        self.classes.append(kind)
        methods: list[Binding] = []
        data: list[Binding] = []
        used = functions.names_in_annotations(attributes.get("__annotations__", {}))
        namespace = namespaces.namespace_named(kind.__module__)
        for name, value in attributes.items():
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            (methods if type(function) in _FIRST else data).append(self._binding(known, name, value))
            used += self._names_for(function, namespace) if namespace else []
        if place := base.global_of(kind):
            used.insert(0, place[1])
        # An instance among the globals or the attributes finds its methods and constants there.
        bindings = [*methods, *(self.globals_named(namespace, used) if namespace else ()), *data]
        if namespace and source.mentions(namespace, "__subclasses__"):
            bindings += filter(base.global_of, type.__subclasses__(kind))
        return classes.make_class, making, (bindings, rest), None, None, classes.finish_class


def _maker_of_generator(holder: Holder, name: str, value: Any) -> Any:
    """A random generator that was given no seed gets a new one in each process, as it would from an import."""
    kind = type(value)
    if not imported.is_generator(value):
        return None
    namespace = namespaces.namespace_named(holder.kind().__module__) if isinstance(holder, Class) else holder
    if not isinstance(namespace, Namespace) or not source.is_unseeded(namespace, name):
        return None
    return getattr(sys.modules[kind.__module__], "default_rng", kind)


def _defined(namespace: Namespace, code: CodeType, name: str, needs: Any) -> Any:
    """Decorate a function anew, as for `torch.jit.script`, whose result cannot be pickled."""
    made: dict[str, Any] = {}
    exec(code, namespace.values, made)
    return made[name]


def _same_parameter(tensor: Any, key: tuple[Any, ...]) -> Any:
    return process.received_parameters.setdefault(key, tensor)


def _bind(value: Any, holder: Any, name: str, stamp: tuple[str, int, int, int]) -> Any:
    raise AssertionError("Only `load` reads definitions.")


class _DefinitionsLoader(pickle.Unpickler):
    def __init__(self, file: Any, buffers: Iterator[Any] | None) -> None:
        super().__init__(file, buffers=buffers)
        self.offered: list[tuple[Holder, str]] = []
        self.classes: list[type] = []

    def persistent_load(self, counterpart: Any) -> Any:
        return counterpart

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._bind if found is _bind else self._finish_class if found is classes.finish_class else found

    def _bind(self, value: Any, holder: Any, name: str, stamp: tuple[str, int, int, int]) -> Any:
        holder = process.classes[holder] if isinstance(holder, type) else holder
        self.offered.append((holder, name))
        return holder.offer(name, value, Stamp(*stamp), base.checksum)

    def _finish_class(self, kind: type, state: Any) -> None:
        self.classes.append(kind)
        classes.finish_class(kind, state)


def load(file: Any, buffers: Iterator[Any] | None) -> list[type]:
    """Return the classes."""
    loader = _DefinitionsLoader(file, buffers)
    imported.note_modules()
    try:
        loader.load()
    except BaseException:
        _forget_unfinished(loader.offered)
        raise
    finally:
        loader.memo.clear()  # It holds the loader's own methods, and so would wait for the garbage collector.
    for holder, name in loader.offered:
        if (arrival := holder.arrivals.get(name)) and not arrival.is_whole:
            value = holder.names.get(name)
            arrival.checksum, arrival.is_whole = None if _is_fixed(value) else base.checksum(value), True
    for kind in loader.classes:
        classes.keep(kind)
    return loader.classes


def _forget_unfinished(offered: list[tuple[Holder, str]]) -> None:
    """A value in a cycle is bound before it is filled. After an error, the next message must bring it again."""
    for holder, name in offered:
        if (arrival := holder.arrivals.get(name)) and not arrival.is_whole:
            with contextlib.suppress(KeyError):
                del holder.arrivals[name]
                if isinstance(holder, Namespace):
                    del holder.values[name]
