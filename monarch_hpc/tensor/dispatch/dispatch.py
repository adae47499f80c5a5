"""The path of each op from torch's dispatcher to a command."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.call_sites import here, in_codec
from monarch_hpc.tensor.base.patches import Changes
from monarch_hpc.tensor.commands import OP, Effect, Ref, fill
from monarch_hpc.tensor.dispatch import waiting
from monarch_hpc.tensor.dispatch.inference import OpFacts, OpPlan, by_name
from monarch_hpc.tensor.dispatch.shape_cache import WAITS, new_plan, op_facts, plans, scan
from monarch_hpc.tensor.engine.checks import is_recorded, mesh_stream_for, refuse_inference_grad, refuse_integer_grad
from monarch_hpc.tensor.engine.shards import MeshStream, Shard, mesh_stream_of, new_shards, shard_of
from monarch_hpc.tensor.values import local
from monarch_hpc.tensor.values.origins import refuse_change
from monarch_hpc.tensor.values.tensor import Tensor, is_inference, rebind, view, wrap
from monarch_hpc.torch_internals import tree_map_only

_COPIES = torch.ops.aten.copy_.default, torch.ops.aten.fill_.Tensor
_VIEW_AS_DTYPE = torch.ops.aten.view.dtype  # Unlike other views, it is an inference tensor as a new one would be.
_DETACH = torch.ops.aten.detach.default
_default_dtype = torch.get_default_dtype


def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Issue one op. This is the hot path, and has the signature of `__torch_dispatch__`."""
    if op is _DETACH and type(args[0]) is Tensor:
        return _detached(args[0])
    facts = op_facts.get(id(op)) or op_facts.setdefault(id(op), OpFacts(op))
    site = here()
    if Tensor not in types and (active.mesh is None or site in in_codec):
        return op(*args, **(kwargs or {}))
    if facts.is_special:
        return _special(facts, site, args, kwargs or {})
    key: list[Any] = [facts, dtype := _default_dtype()]
    tensors: list[Any] = []
    numbers: list[Any] = []
    scan(args, key, tensors, numbers, facts.ignores_numbers)
    if facts.reads_grad_mode:
        key.append(torch.is_grad_enabled())
    if kwargs:
        key += kwargs
        scan(kwargs.values(), key, tensors, numbers, facts.ignores_numbers)

    inputs: list[Shard] = []
    reads: list[Ref] = []
    try:
        mesh_stream = tensors[0]._shard.aliases.mesh_stream if tensors else mesh_stream_of(active.mesh, active.stream)
        is_fine = mesh_stream.stream is active.stream
        for tensor in tensors:
            inputs.append(shard := tensor._shard)
            reads.append(shard.ref)
            if (aliases := shard.aliases).mesh_stream is not mesh_stream or aliases.no_read:
                is_fine = False
    except AttributeError:
        is_fine = False
    if facts.composite and (result := _split(facts, mode, tensors, is_fine, args, kwargs or {})) is not NotImplemented:
        return result
    if not is_fine:
        return _mixed(op, tensors, args, kwargs or {})

    plan = plans.get(whole := tuple(key)) or new_plan(facts, whole, args, kwargs, tensors, numbers)
    engine, effect = mesh_stream.engine, plan.effect
    if facts.composite and (plan.returns_views or plan.mutated) and not op.is_view:  # A view was asked about above.
        result = _split(facts, mode, tensors, True, args, kwargs or {}, aliases=True)
        if result is not NotImplemented:
            return result
    if inputs and inputs[0].aliases.has_inference and not plan.returns_views and is_inference(tensors[0]):
        refuse_inference_grad(op, tensors)
    if dtype is not engine.default_dtype and effect:
        effect = max(effect, Effect.FLAGS)
    if plan is WAITS or (engine.is_here and effect > Effect.CALLS and waiting.needs_turns(mesh_stream)):
        return _unplanned(facts, mesh_stream, args, kwargs or {})
    if plan.is_simple:
        meta, source = plan.outputs[0]
        shard = Shard(meta, mesh_stream, inputs[source].aliases if source >= 0 else None)
        detail = (plan.recipe, tuple(numbers)) if numbers else plan.bare_detail
        if not engine.issue_simple(mesh_stream, site, reads, shard, detail, effect):
            engine.issue(OP, mesh_stream, site, inputs, (shard,), (), detail, effect)
        if not inputs and not meta.spec.size:
            _note_constant(shard, facts, args, kwargs or {})
        return wrap(shard) if source < 0 or op is _VIEW_AS_DTYPE else view(shard, tensors[source])

    mutated = [inputs[index] for index in plan.mutated]
    for index in plan.mutated:
        aliases = inputs[index].aliases
        if aliases.no_write:
            mesh_stream_for(op, tensors, args, kwargs, plan.mutated)
        if aliases.origin and is_recorded(*tensors):
            refuse_change(op, torch_internals.root_of(tensors[index]))
    if plan.reshaped or facts.counts_writes:
        _check_targets(facts, plan, tensors)
    if facts.passes_grad:
        refuse_integer_grad(op, tensors[: len(mutated)], tensors[len(mutated) :])
    constants = _counted(op, tensors, args, kwargs or {}) if facts.may_count else ()
    outputs = new_shards(plan.outputs, mesh_stream, inputs)
    engine.issue(OP, mesh_stream, site, inputs, outputs, mutated, (plan.recipe, tuple(numbers)), effect)
    for shard, constant in zip(mutated, constants, strict=False):
        shard.aliases.constant = constant
    if facts.counts_writes and mutated and not torch.is_inference_mode_enabled():
        torch.autograd.graph.increment_version([tensors[index] for index in plan.mutated])
    for index in reversed(plan.reshaped):
        rebind(tensors[index], outputs.pop())
    for shard, (_, source) in zip(outputs, plan.outputs, strict=False):
        tensors.append(wrap(shard) if source < 0 else view(shard, tensors[source]))
    return fill(plan.result, tensors)[0]


def _dispatch_on_tensor(kind: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if active.stand_in:  # A propagator has found this outside the pytree of its arguments.
        args, kwargs = tree_map_only(Tensor, active.stand_in, (args, kwargs or {}))
        return op(*args, **kwargs)
    return dispatch(None, op, types, args, kwargs)


CHANGES = Changes(methods={"__torch_dispatch__": classmethod(_dispatch_on_tensor)})


def _check_targets(facts: OpFacts, plan: OpPlan, tensors: list[Tensor]) -> None:
    """Make the checks that torch leaves to its kernels, which on the workers see other tensors."""
    for index in plan.reshaped:
        refuse_change(facts.op, tensors[index])
    for meta, source in plan.outputs if plan.reshaped else ():
        shard = shard_of(tensors[source]) if 0 <= source < len(tensors) else None
        if shard and shard.aliases.is_fixed and meta.spec.storage_bytes > shard.meta.spec.storage_bytes:
            raise RuntimeError(
                "Trying to resize storage that is not resizable: the distributed tensor shares it with an array or an "
                "ordinary tensor. Resize its clone()."
            )
    for index in plan.mutated:
        target = tensors[index]
        if index in plan.reshaped and facts.ignores_numbers and sum(target is other for other in tensors) > 1:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape of {facts.op}"
            )
        if not (torch.is_inference_mode_enabled() or torch_internals.has_version(target)):
            raise RuntimeError(
                "Inplace update to inference tensor outside InferenceMode is not allowed. Clone it first."
            )


def _split(
    facts: OpFacts, mode: Any, tensors: Any, is_fine: bool, args: Any, kwargs: Any, aliases: bool = False
) -> Any:
    """In inference mode, ops such as einsum arrive whole.

    Split those that view or write an input, which torch must track, and those with local tensors or autocast.
    """
    specs = (tensor._shard.meta.spec for tensor in tensors if type(tensor) is Tensor)
    device = next((spec.device for spec in specs if spec.dtype.is_floating_point), None)
    # This brings back the caller's autocast and tracking of views, unless they have acted on the op itself.
    is_handled = torch_internals.is_handled_above(facts.op, device)
    with nullcontext() if is_handled else enable_reentrant_dispatch():
        is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
        aliases |= facts.op.is_view or (facts.name.endswith("dropout") and not all(args[1:3]))  # It gives its input.
        if is_fine and not is_cast and (is_handled or not aliases):
            return NotImplemented
        if not aliases:
            refuse_inference_grad(facts.op, tensors)
        with mode or nullcontext(), torch_internals.skipping_autograd():
            return facts.composite(*args, **kwargs)  # type: ignore[misc]


def _unplanned(facts: OpFacts, mesh_stream: MeshStream, args: Any, kwargs: Any) -> Any:
    generator = by_name(facts, args, kwargs).get("generator")
    if generator is None or (mesh_stream.engine.has_workers and not torch_internals.is_default(generator)):
        result = waiting.run(facts, mesh_stream, args, kwargs)
        return args[0] if facts.name.endswith("_") and type(result) is Tensor else result
    args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
    return dispatch(None, facts.op, (Tensor,), args, kwargs)


def _note_constant(shard: Shard, facts: OpFacts, args: Any, kwargs: Any) -> None:
    if facts.name in ("scalar_tensor", "zeros", "ones", "full") and not active.block:
        shard.aliases.constant = facts.op(*args, **{**kwargs, "device": "cpu"})


def _counted(op: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Return the new values of known constants. Adam reads its step count after each `+= 1`, and would wait."""
    copies = {}
    for tensor in tensors:
        if active.block or (constant := (shard := shard_of(tensor)).constant) is None or shard.meta.spec.size:
            return []
        copies[shard.aliases] = constant.clone()

    def copy(value: Any) -> Any:
        if type(value) is list:
            return list(map(copy, value))
        return copies[value._shard.aliases] if type(value) is Tensor else value

    args = copy(list(args))
    result = op(*args, **kwargs)
    return args[0] if result is None else [result]


def _mixed(op: Any, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    """Run an op whose tensors are not all on the active mesh stream, or raise the misuse."""
    if op in _COPIES and (type(args[0]) is Tensor) != (type(args[1]) is Tensor):
        target, source = args[:2]
        if not (source.requires_grad and torch.is_grad_enabled()):  # Its gradient would be on the wrong side.
            mesh_stream = mesh_stream_for(op, [target if type(target) is Tensor else source])
            if type(target) is Tensor:
                return dispatch(None, op, (Tensor,), (target, local.upload(source, mesh_stream)))
            return op(target, local.download(source, "the source of copy_()"))
    varying = [one for one in tensors if isinstance(one, Tensor) and shard_of(one).constant is None]
    if not varying or torch_internals.running_node() is None:
        mesh_stream_for(op, tensors, args, kwargs)

    def move(tensor: Tensor) -> Tensor:
        """A backward formula makes its constants on the active mesh."""
        if (constant := shard_of(tensor).constant) is None or tensor.dim():
            return tensor
        return local.upload(constant, shard_of(varying[0]).aliases.mesh_stream)

    args, kwargs = tree_map_only(Tensor, move, (args, kwargs))
    scan([args, list(kwargs.values())], [], tensors := [], [], False)
    mesh_stream_for(op, tensors, args, kwargs)
    return dispatch(None, op, (Tensor,), args, kwargs)


def _detached(tensor: Tensor) -> Tensor:
    if torch.is_inference_mode_enabled():
        return view(tensor._shard, tensor)
    if not is_inference(tensor):
        return wrap(tensor._shard)
    with torch_internals.without_dispatch():  # Torch then gives an inference tensor that may be written.
        detached = torch_internals.make_subclass(Tensor, tensor)
    detached._shard = tensor._shard
    return detached


def _special(facts: OpFacts, site: int, args: Any, kwargs: Any) -> Any:
    op = facts.op
    tensors: list[Any] = []
    scan(args, [], tensors, [], False)
    if not any(type(tensor) is Tensor for tensor in tensors):
        if facts.name.startswith("lift_fresh"):
            is_borrowed = facts.name == "lift_fresh" and not args[0].untyped_storage().resizable()
            return (local.share if is_borrowed else local.upload)(args[0], mesh_stream_of(active.mesh, active.stream))
        if facts.name in ("_local_scalar_dense", "item", "is_nonzero") or op.namespace == "profiler":
            return op(*args, **kwargs)
    mesh_stream = mesh_stream_for(op, tensors, args, kwargs)
    if facts.name.startswith("lift_fresh"):
        return args[0]
    if facts.gives_value and len(tensors) == 1 and (constant := tensors[0]._shard.constant) is not None:
        return op(constant)
    return waiting.value_of(facts, mesh_stream, site, args, kwargs)
