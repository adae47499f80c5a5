"""What `mesh.activate()` does to torch."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, hooks, wrapping
from monarch_hpc.tensor.dispatch.dispatch import dispatch
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import count_function_modes, without_functions, without_subclass_functions

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_OPERATORS = [f"__{side}{name}__" for name in _ARITHMETIC + _BITWISE for side in ("", "r", "i")]
_OPERATORS += [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_NO_MEMORY = "its data is not allocated yet"
_NO_HISTORY = "new_fn INTERNAL ASSERT"  # Torch replays a subclass's view to give it a new history.
_OPERANDS = {Tensor, int, float}
_JOINS = (torch.cat, torch.stack)


class _Dispatching(torch_internals.BareDispatchMode):
    __torch_dispatch__ = dispatch


def call(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Run a torch function on the mesh of its first tensor, so that the tensors it makes inside go there too."""
    first = args[0] if args else None
    if function in _JOINS and type(first) in (list, tuple) and first:
        first = first[0]
    mesh = active.mesh
    is_common = type(first) is Tensor and mesh is not None and not (kwargs and "device" in kwargs)
    if rewrites := hooks.rewritten.get(function) if is_common else hooks.rewrites:
        for rewrite in rewrites:
            function, args, kwargs = rewrite(function, args, kwargs)
        first = args[0] if args else None
    if type(first) is not Tensor and types:
        parts = (part for arg in args for part in (arg if isinstance(arg, list | tuple) else [arg]))
        first = next((part for part in parts if type(part) is Tensor), None)
    try:
        with without_subclass_functions():
            own = first._shard.aliases.mesh_stream.mesh if type(first) is Tensor else mesh
            if own is mesh or active.stand_in:
                return function(*args, **kwargs) if kwargs else function(*args)
            depth = len(_stack.open)
            try:
                with Activation(own, inner=True):
                    return function(*args, **(kwargs or {}))
            except KeyboardInterrupt:  # It may have come just before the block, or just after.
                for activation in _stack.open[depth:]:
                    activation.close()
                raise
    except RuntimeError as error:
        if _NO_HISTORY in str(error):
            raise RuntimeError(
                "This view's base, a distributed tensor, no longer requires grad and has changed. Make the view again."
            ) from None
        if _NO_MEMORY not in str(error):
            raise
    raise RuntimeError(
        f"{getattr(function, '__name__', 'This call')}() reads the memory of a distributed tensor, which is not here. "
        "Call it inside a remote() function, or on what inspect() returns."
    )


class _Calling(TorchFunctionMode):
    __torch_function__ = call


def _reraising(base: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Torch turns a TypeError inside an operator into NotImplemented. That loses the text, and makes `==` False."""

    def operator(self: Any, other: Any) -> Any:
        active.misuse = None
        is_plain = type(self) is Tensor and type(other) in _OPERANDS and count_function_modes() == 1
        if is_plain and self._shard.aliases.mesh_stream.mesh is active.mesh:  # `call` would have nothing to do.
            with without_functions():
                result = base(self, other)
        else:
            result = base(self, other)
        if result is NotImplemented and active.misuse and isinstance(other, torch.Tensor | numbers.Number):
            raise TypeError(active.misuse)
        return result

    return operator


_BASES = {name: getattr(torch.Tensor, name) for name in _OPERATORS if hasattr(torch.Tensor, name)}
CHANGES = Changes(
    methods={"__torch_function__": classmethod(call), **{name: _reraising(base) for name, base in _BASES.items()}},
    while_active=[*(wrapping(torch.Tensor, name, _reraising) for name in _BASES), torch_internals.not_compiling],
)


class _Activations(threading.local):
    def __init__(self) -> None:
        self.open: list[Activation] = []


_stack = _Activations()
_DISPATCHING, CALLING = _Dispatching(), _Calling()


def _switch(mode: Any, stack: torch_internals.ModeStack, is_on: bool) -> None:
    if (mode in stack.modes()) != is_on:
        stack.push(mode) if is_on else stack.pop()


class Activation:
    """Makes a mesh, or None, the active one from now until `close` or the end of its `with`."""

    def __init__(self, mesh: Any, inner: bool = False) -> None:
        self._mesh, self._before = mesh, active.mesh
        self._undo: list[Callable[[], Any]] = []
        try:
            _stack.open.append(self)
            active.mesh = mesh
            self._begin(inner)
        except BaseException:
            self.close()
            raise

    def _begin(self, inner: bool) -> None:
        is_first = self._mesh is not None and self._before is None
        self._toggle(_DISPATCHING, torch_internals.DISPATCH_MODES)
        if is_first:
            self._undo += [change() for change in hooks.per_thread]
        if not inner:
            self._toggle(CALLING, torch_internals.FUNCTION_MODES)
        if is_first and not inner:
            self._undo.append(torch_internals.keep_work_here())  # Here the stream is known.
            self._undo.append(lambda: hooks.while_active.release(self))
            hooks.while_active.acquire(self)

    def _toggle(self, mode: Any, stack: torch_internals.ModeStack) -> None:
        is_on, modes = self._mesh is not None, stack.modes()
        if mode not in modes if is_on else modes[-1:] == [mode]:
            self._undo.append(lambda: _switch(mode, stack, not is_on))
            _switch(mode, stack, is_on)

    def close(self) -> None:
        try:
            self._unwind()
        except KeyboardInterrupt:
            self._unwind()
            raise

    def _unwind(self) -> None:
        while self in _stack.open:
            top = _stack.open[-1]
            while top._undo:
                top._undo[-1]()
                top._undo.pop()
            active.mesh = top._before
            _stack.open.pop()

    def __enter__(self) -> Any:
        return self._mesh

    def __exit__(self, *error: object) -> None:
        self.close()


def deactivate(mesh: Any) -> None:
    if not _stack.open or _stack.open[-1]._mesh is not mesh:
        raise ValueError("Only the mesh that was activated last can be deactivated.")
    _stack.open[-1].close()


class _NoMesh:
    def activate(self) -> Activation:
        """Make torch local again."""
        return Activation(None)

    def deactivate(self) -> None:
        deactivate(None)


no_mesh = _NoMesh()


def get_active_mesh() -> Any:
    if active.mesh is None:
        raise ValueError("No mesh is active. Use `with mesh.activate():`.")
    return active.mesh
