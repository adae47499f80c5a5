"""Backward passes in steps, and custom gradients."""

from __future__ import annotations

import contextlib
import functools
import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from monarch_hpc.keywords import aliases
from monarch_hpc.tensor.api.remote import remote
from monarch_hpc.tensor.api.streams import get_active_stream
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.dispatch.activation import Activation
from monarch_hpc.tensor.values.propagation import split
from monarch_hpc.tensor.values.tensor import Tensor
from monarch_hpc.torch_internals import node_inputs, node_number

Edges = Sequence[torch.Tensor | GradientEdge]


@contextlib.contextmanager
def _under(mesh: Any, stream: Any) -> Iterator[None]:
    with Activation(mesh), stream.activate():
        yield


def _beside(tensors: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """A gradient is on the mesh and stream of the forward op's result."""
    tensor = next((one for one in tensors if isinstance(one, Tensor)), None)
    return _under(None, get_active_stream()) if tensor is None else _under(tensor.mesh, tensor.stream)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _edges(things: Any) -> list[GradientEdge | None]:
    things = [things] if isinstance(things, torch.Tensor | GradientEdge) else things
    return [one if isinstance(one, GradientEdge) else _edge(one) for one in things]


def _edge(tensor: torch.Tensor) -> GradientEdge | None:
    with _beside([tensor]):  # Torch finds a leaf's node through a view of it.
        return get_gradient_edge(tensor) if tensor.requires_grad else None


def _users(roots: Sequence[GradientEdge | None]) -> dict[Any, list[tuple[Any, int]]]:
    """Return, for each node behind the roots, the nodes that give it a gradient, and for which of its inputs."""
    users: dict[Any, list[tuple[Any, int]]] = {root.node: [] for root in roots if root}
    nodes = list(users)
    for node in nodes:
        for earlier, index in node.next_functions:
            if earlier is not None:
                if earlier not in users:
                    nodes.append(earlier)
                users.setdefault(earlier, []).append((node, index))
    return users


class GradientGenerator(Iterator[torch.Tensor | None]):
    """Yields the gradients for `with_respect_to`, in that order. Each runs only the nodes that it still needs."""

    def __init__(self, roots: Any = (), with_respect_to: Edges = (), grad_roots: Any = ()) -> None:
        roots = [roots] if isinstance(roots, torch.Tensor | GradientEdge) else list(roots)
        given = [grad_roots] if isinstance(grad_roots, torch.Tensor) else list(grad_roots)
        edges = _edges(roots)
        self._users, self._wanted = _users(edges), _edges(with_respect_to)[::-1]
        self._claims = Counter((edge.node, edge.output_nr) for edge in self._wanted if edge)
        self._grads: dict[tuple[Any, int], torch.Tensor] = {}
        self._done: set[Any] = set()
        self._useful = self._behind([edge for edge in self._wanted if edge])
        for root, edge, grad in zip(roots, edges, given + [None] * (len(roots) - len(given)), strict=True):
            if edge is None:
                raise RuntimeError("A root of grad_generator does not require grad, so it has no graph.")
            if grad is None and isinstance(root, GradientEdge):
                raise ValueError("A root that is a GradientEdge needs its gradient in grad_roots.")
            with _beside([root if grad is None else grad]):
                self._add(edge.node, edge.output_nr, torch.ones_like(root) if grad is None else grad)

    def _behind(self, edges: Sequence[GradientEdge]) -> set[Any]:
        """Return the nodes that have not run, and that these gradients wait for."""
        nodes = [user for edge in edges for user, index in self._users.get(edge.node, ()) if index == edge.output_nr]
        found: set[Any] = set()
        while nodes:
            if (node := nodes.pop()) not in found and node not in self._done:
                found.add(node)
                nodes += [user for user, _ in self._users[node]]
        return found

    def __next__(self) -> torch.Tensor | None:
        if not self._wanted:
            raise StopIteration
        edge = self._wanted.pop()
        if edge is None:
            return None
        for node in self._in_order(self._behind([edge])):
            self._run(node)
        key = (edge.node, edge.output_nr)
        self._claims[key] -= 1
        is_needed = self._claims[key] or (edge.node in self._useful and edge.node not in self._done)
        return self._grads.get(key) if is_needed else self._grads.pop(key, None)

    def _in_order(self, nodes: set[Any]) -> Iterator[Any]:
        """Of the nodes that are ready, the latest of the forward pass goes first, as in torch."""
        waits = {node: sum(user in nodes for user, _ in self._users[node]) for node in nodes}
        ready = sorted((-node_number(node), id(node), node) for node, count in waits.items() if not count)
        while ready:
            yield (node := heapq.heappop(ready)[2])
            for earlier, _ in node.next_functions:
                if earlier in waits:
                    waits[earlier] -= 1
                    if not waits[earlier]:
                        heapq.heappush(ready, (-node_number(earlier), id(earlier), earlier))

    def _run(self, node: Any) -> None:
        self._done.add(node)
        keys = [(node, index) for index in range(len(node_inputs(node)))]
        grads = [self._grads.get(key) if self._claims[key] else self._grads.pop(key, None) for key in keys]
        if all(grad is None for grad in grads):
            return
        with _beside(grads), torch.no_grad():
            results = _call_node(node, grads)
        for (earlier, index), grad in zip(node.next_functions, results, strict=True):
            if grad is not None and (earlier in self._useful or self._claims[earlier, index]):
                with _beside([grad]), torch.no_grad():
                    self._add(earlier, index, grad)

    def _add(self, node: Any, index: int, grad: torch.Tensor) -> None:
        expected = node_inputs(node)[index]
        if grad.is_complex() and not expected.dtype.is_complex:
            grad = grad.real
        grad = grad.sum_to_size(expected.shape).to(expected.dtype)
        self._grads[node, index] = self._grads[node, index] + grad if (node, index) in self._grads else grad


def _call_node(node: Any, grads: list[Any]) -> Sequence[Any]:
    """Return one gradient for each of the node's `next_functions`."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return _as_tuple(node(*grads))
    some = next(grad for grad in grads if grad is not None)
    specs = node_inputs(node)
    grads = [some.new_zeros(s.shape, dtype=s.dtype) if g is None else g for g, s in zip(grads, specs, strict=True)]
    results = _as_tuple(node.apply(*grads))
    needed = iter([grad for grad, is_needed in zip(results, node.needs_input_grad, strict=False) if is_needed])
    return [None if earlier is None else next(needed) for earlier, _ in node.next_functions]


def grad_generator(roots: Any = (), with_respect_to: Edges = (), grad_roots: Any = ()) -> GradientGenerator:
    """Return a lazy iterator of gradients, so that other work can go between them. `.grad` is untouched."""
    return GradientGenerator(roots, with_respect_to, grad_roots)


def gradient_execution_order(roots: Any, with_respect_to: Edges) -> list[int]:
    """Return indices into `with_respect_to`, in the order in which their gradients complete."""
    users, edges = _users(_edges(roots)), _edges(with_respect_to)

    def first_use(index: int) -> float:
        edge = edges[index]
        uses = [user for user, slot in users.get(edge.node, ()) if slot == edge.output_nr] if edge else []
        return min((node_number(user) for user in uses), default=float("inf"))

    return sorted(range(len(edges)), key=first_use, reverse=True)


def _closed_tensors(function: Any) -> list[tuple[int, Callable[[Sequence[Any]], Any], list[torch.Tensor]]]:
    found = []
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            tensors, build = split(cell.cell_contents, torch.Tensor)
            found += [(index, build, tensors)] if tensors else []
    return found


class _GradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, *args: Any) -> Any:
        result, backward = function(*args)
        closed = _closed_tensors(backward)
        ctx.where = active.mesh, get_active_stream()
        ctx.save_for_backward(*(tensor for _, _, tensors in closed for tensor in tensors))
        # Autograd alone holds the tensors, so that it can check them and free them.
        ctx.cells = [(index, build, len(tensors)) for index, build, tensors in closed]
        ctx.function = _with_cells(backward, {index: None for index, _, _ in ctx.cells})
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = iter(ctx.saved_tensors)
        contents = {index: build([next(saved) for _ in range(count)]) for index, build, count in ctx.cells}
        with _under(*ctx.where):
            results = _with_cells(ctx.function, contents)(*grads)
        return None, *(results if isinstance(results, tuple | list) else [results])


def _with_cells(function: Any, contents: dict[int, Any]) -> Any:
    if not contents:
        return function
    cells = [type(cell)(contents[i]) if i in contents else cell for i, cell in enumerate(function.__closure__)]
    clone = type(function)(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def grad_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a gradient to `function(*args)`, which returns its result and `backward(*grads)`.

    That returns a gradient or None for each argument, and runs under the mesh and stream of the forward call.
    """

    @functools.wraps(function)
    def apply(*args: Any) -> Any:
        return _GradFunction.apply(function, *args)

    return apply


_OF_CONTEXT = ("needs_input_grad", "_constants", "_materializes")


class _FunctionContext:
    """What an `autograd.Function` gets as `ctx` on a worker."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update({"saved_tensors": (), "_constants": (), "_materializes": True, **attributes})

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._constants = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = value


def _forward(kind: Any, needs: tuple[bool, ...], args: Sequence[Any]) -> Any:
    ctx = _FunctionContext(needs_input_grad=needs)
    args = [arg.requires_grad_() if need else arg for arg, need in zip(args, needs, strict=True)]
    with torch.no_grad():
        if kind.setup_context is torch.autograd.Function.setup_context:
            result = kind.forward(ctx, *args)
        else:
            kind.setup_context(ctx, tuple(args), result := kind.forward(*args))
    constants = [index for index, part in enumerate(_as_tuple(result)) if any(part is one for one in ctx._constants)]
    attributes = {name: value for name, value in vars(ctx).items() if name not in _OF_CONTEXT}
    # As a key, these are part of the structure. The script would wait at each call for a leaf that is no tensor.
    return result, attributes, {(tuple(constants), ctx._materializes): ()}


def _backward(kind: Any, attributes: dict[str, Any], grads: Sequence[Any]) -> Any:
    with torch.no_grad():
        results = kind.backward(_FunctionContext(**attributes), *grads)
    return [() if grad is None else (grad,) for grad in _as_tuple(results)]


@aliases(cls="target_class")
def remote_autograd_function(target_class: Any, name: str | None = None) -> Any:
    """Return an `autograd.Function` like this one, whose forward and backward each run as one cached remote call."""
    run_forward, run_backward = remote(_forward), remote(_backward)

    def forward(ctx: Any, *args: Any) -> Any:
        result, attributes, ((constants, materializes),) = run_forward(target_class, ctx.needs_input_grad, args)
        tensors, ctx.build = split({**attributes, "needs_input_grad": ctx.needs_input_grad}, torch.Tensor)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(materializes)
        ctx.mark_non_differentiable(*(_as_tuple(result)[index] for index in constants))
        return result

    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        return tuple(
            found[0] if found else None for found in run_backward(target_class, ctx.build(ctx.saved_tensors), grads)
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name or f"Remote{target_class.__name__}", (torch.autograd.Function,), methods)
