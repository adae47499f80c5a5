"""Distributed tensors, and the path of each op from torch's dispatcher to a command."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from monarch_hpc.actor.tensors import HoldsShards
from monarch_hpc.tensor import plans, sites
from monarch_hpc.tensor.checks import lane_for, misuse
from monarch_hpc.tensor.client import Lane, Shard, active, lane_of, new_shards
from monarch_hpc.tensor.commands import CALL, OP, Call, Raw, Spec, fill, op_named
from monarch_hpc.tensor.movement import Dims, MeshSlice, issue_reduce, issue_transfer
from monarch_hpc.tensor.payload import Packer
from monarch_hpc.tensor.plans import OpFacts, Plan, locally, meta_of

_MOST_PLANS = 16384
_PLAIN = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_make_wrapper, _default_dtype, _here = torch.Tensor._make_wrapper_subclass, torch.get_default_dtype, sites.here
_DATA: Any = torch._C.TensorBase.data
_ADD_ = torch.ops.aten.add_.Tensor
_facts: dict[int, OpFacts] = {}
_plans: dict[tuple[Any, ...], Plan] = {}


class Tensor(torch.Tensor):
    """A tensor with one shard on each rank of a mesh, and no data here."""

    _shard: Shard

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if active.stand_in:  # A propagator has found this outside the pytree of its arguments.
            args, kwargs = tree_map_only(Tensor, active.stand_in, (args, kwargs or {}))
            return op(*args, **kwargs)
        return dispatch(None, op, types, args, kwargs)

    @property
    def mesh(self) -> Any:
        return self._shard.aliases.lane.mesh

    @property
    def stream(self) -> Any:
        return self._shard.aliases.lane.stream

    @property
    def dropped(self) -> bool:
        return self._shard.aliases.is_dropped

    def drop(self) -> None:
        """Free the storage now, for this tensor and all its views."""
        aliases = self._shard.aliases
        if aliases.loans:
            raise misuse("drop", [self], {}, {id(self): ("BORROWED", aliases.no_write[1] if aliases.no_write else 0)})
        aliases.drop(_here())

    def reduce(
        self, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: Any = None, out: Tensor | None = None
    ) -> Tensor:
        """Combine the shards of the ranks that differ only in `dims`, or of all for `()`.

        Args:
            reduction: sum, avg, product, min, max, band, bor or bxor; or stack, which gathers.
            scatter: Give coordinate i only row i. With stack, that is an all-to-all.
        """
        shard = issue_reduce(self, dims, reduction, scatter, mesh, out)
        if out is None:
            return wrap(shard)
        torch.autograd.graph.increment_version(out)
        return out

    def reduce_(self, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: Any = None) -> Tensor:
        """`reduce`, in place."""
        if scatter or reduction == "stack":
            raise ValueError("scatter and stack change the shape, so they cannot work in place. Use reduce().")
        return self.reduce(dims, reduction, mesh=mesh, out=self)

    def to_mesh(self, mesh: Any, stream: Any = None) -> Tensor:
        """Return a copy on a mesh. Ranks pair by the names of dimensions, and the target's other ones broadcast."""
        return self._sent(self.mesh, mesh, stream)

    def _sent(self, senders: Any, mesh: Any, stream: Any) -> Tensor:
        return wrap(issue_transfer(self, senders._shape, mesh, stream))

    def slice_mesh(self, **dims: Any) -> MeshSlice:
        """Pick the ranks from which `to_mesh` sends."""
        return MeshSlice(self, dims)

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Tensor):
            raise misuse("data=", [value], {}, {id(value): ("LOCAL_TENSOR", 0)})
        _rebind(self, value._shard)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        meta = self._shard.meta
        return torch.device("cuda", 0) if meta.spec.device == "cuda" else meta.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._shard.meta.spec.device == "cuda"

    is_meta = False

    def tolist(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("A distributed tensor has no data here. Fetch one rank's shard with inspect(tensor).")

    numpy = __array__ = __dlpack__ = tolist

    def __repr__(self) -> str:  # type: ignore[override]
        spec, lane = self._shard.meta.spec, self._shard.aliases.lane
        flags = ", requires_grad=True" * self.requires_grad + ", dropped" * self.dropped
        where = f"device={spec.device!r}, mesh={lane.mesh.extent}, stream={lane.stream.name!r}"
        return f"Tensor(shape={spec.size}, dtype={spec.dtype}, {where}{flags})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec and not self.dim() else repr(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the autograd graph support deepcopy. Detach it first.")
        shard, spec = self._shard, self._shard.meta.spec
        key = (id(shard.aliases), spec.dtype)  # Copies of views share a storage too.
        with torch.no_grad():
            if key not in memo:
                memo[key] = self.as_strided([spec.storage_bytes // spec.dtype.itemsize], [1], 0).clone()
            twin = memo[id(self)] = memo[key].as_strided(spec.size, spec.strides, spec.offset).detach()
        twin.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy({name: value for name, value in vars(self).items() if name != "_shard"}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if active.loan is None:
            raise HoldsShards(
                "A distributed tensor has no data to pickle or save. Fetch one rank's shard with inspect(tensor)."
            )
        return active.loan.add(self)


def wrap(shard: Shard) -> Tensor:
    meta = shard.meta
    size, strides, offset, dtype, _, _, conj, neg = meta.spec
    tensor: Any = _make_wrapper(Tensor, size, strides, offset, None, dtype, torch.strided, meta.device)
    tensor._shard = shard
    if conj or neg:
        torch._C._set_conj(tensor, conj)
        torch._C._set_neg(tensor, neg)
    return tensor


def _view(shard: Shard, base: Tensor) -> Tensor:
    """A view is an inference tensor only if its base is one."""
    if not torch.is_inference_mode_enabled():
        return wrap(shard)
    with locally(), torch.inference_mode(base.is_inference()):
        return wrap(shard)


def _rebind(tensor: Tensor, shard: Shard) -> None:
    with locally(), torch.inference_mode(tensor.is_inference()), torch._C._DisableTorchDispatch():
        _DATA.__set__(tensor, wrap(shard))
    tensor._shard = shard


def _scan(values: Iterable[Any], key: list[Any], tensors: list[Any], numbers: list[Any], is_loose: bool) -> None:
    """Sort the arguments of an op into what its plan depends on, and what goes in the plan's slots."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            key.append(value._shard.meta)
        elif kind is int:
            if is_loose:
                numbers.append(value)
                key += (kind, value.bit_length(), value < 0)
            else:
                key += (kind, value)
        elif kind is list or kind is tuple:
            key += (list, len(value))
            _scan(value, key, tensors, numbers, False if value and type(value[0]) is int else is_loose)
        elif kind in _PLAIN:
            key.append(value)
        elif kind is float or kind is complex:
            numbers.append(value)
            key += (kind, None if is_loose else value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
        else:
            key.append(_UNSUPPORTED)
            numbers.append(value)


_UNSUPPORTED = object()


def _new_plan(facts: OpFacts, key: tuple[Any, ...], args: Any, kwargs: Any, tensors: Any, numbers: Any) -> Plan:
    if _UNSUPPORTED in key:
        kind = next(type(value).__name__ for value in numbers if not isinstance(value, int | float | complex))
        raise TypeError(
            f"{facts.op} was given a {kind}, which cannot go to the workers. Use one inside a remote() function; to "
            "seed the workers' own generators, call builtins.random.set_manual_seed_remote()."
        )
    slots = [0, len(tensors)]

    def template(value: Any, is_loose: bool) -> Any:
        if isinstance(value, list | tuple):
            return [template(item, is_loose and type(value[0]) is not int) for item in value]
        is_number = type(value) in (float, complex) or (is_loose and type(value) is int)
        if not (is_number or isinstance(value, Tensor)):
            return value
        slots[is_number] += 1
        return (slots[is_number] - 1,)

    args = [template(value, facts.is_loose) for value in args]
    kwargs = {name: template(value, facts.is_loose) for name, value in (kwargs or {}).items()}
    plan = plans.infer(facts, args, kwargs, [tensor._shard.meta for tensor in tensors], numbers)
    if len(_plans) >= _MOST_PLANS:
        for old in list(_plans)[::2]:
            _plans.pop(old, None)
    _plans[key] = plan
    return plan


def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Issue one op. This is the hot path, and has the signature of `__torch_dispatch__`."""
    facts = _facts.get(id(op)) or _facts.setdefault(id(op), OpFacts(op))
    site = _here()
    if Tensor not in types and (active.mesh is None or site in sites.in_codec):
        return op(*args, **(kwargs or {}))
    if facts.is_special:
        return _special(facts, site, args, kwargs or {})
    key: list[Any] = [facts, _default_dtype()]
    tensors: list[Any] = []
    numbers: list[Any] = []
    _scan(args, key, tensors, numbers, facts.is_loose)
    if kwargs:
        key += kwargs
        _scan(kwargs.values(), key, tensors, numbers, facts.is_loose)

    try:
        inputs = [tensor._shard for tensor in tensors]
        lane = inputs[0].aliases.lane if inputs else lane_of(active.mesh, active.stream)
        is_fine = lane.stream is active.stream
        for shard in inputs:
            if shard.aliases.lane is not lane or shard.aliases.no_read:
                is_fine = False
    except AttributeError:
        is_fine = False
    if not is_fine:
        return _with_constants_moved(op, tensors, args, kwargs or {})

    plan = _plans.get(whole := tuple(key)) or _new_plan(facts, whole, args, kwargs, tensors, numbers)
    if plan.is_simple:
        meta, source = plan.outputs[0]
        shard = Shard(meta, lane, inputs[source].aliases if source >= 0 else None)
        lane.engine.issue(OP, lane, site, inputs, (shard,), (), (plan.recipe, tuple(numbers)))
        if not inputs and not meta.spec.size:
            _note_constant(shard, facts, args, kwargs or {})
        return wrap(shard) if source < 0 else _view(shard, tensors[source])

    mutated = [inputs[index] for index in plan.mutated]
    for shard in mutated:
        if shard.aliases.no_write:
            lane_for(op, tensors, args, kwargs, plan.mutated)
    # Adam reads its step count after each `+= 1`, which would otherwise wait for the workers.
    constant = inputs[0].aliases.constant if op is _ADD_ and len(inputs) == 1 and not active.block else None
    outputs = new_shards(plan.outputs, lane, inputs)
    lane.engine.issue(OP, lane, site, inputs, outputs, mutated, (plan.recipe, tuple(numbers)))
    if constant is not None and not args[0].dim() and args[0].dtype is constant.dtype:
        inputs[0].aliases.constant = op(constant, *args[1:], **(kwargs or {}))
    for index in reversed(plan.reshaped):
        _rebind(tensors[index], outputs.pop())
    for shard, (_, source) in zip(outputs, plan.outputs, strict=False):
        tensors.append(wrap(shard) if source < 0 else _view(shard, tensors[source]))
    return fill(plan.result, tensors)[0]


def _note_constant(shard: Shard, facts: OpFacts, args: Any, kwargs: Any) -> None:
    if facts.name in ("scalar_tensor", "zeros", "ones", "full") and not active.block:
        shard.aliases.constant = facts.op(*args, **{**kwargs, "device": "cpu"})


def _with_constants_moved(op: Any, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    """Raise the misuse, unless the only fault is a constant that a backward formula has made on the active mesh."""
    varying = [one for one in tensors if isinstance(one, Tensor) and one._shard.aliases.constant is None]
    if not varying or torch._C._current_autograd_node() is None:
        lane_for(op, tensors, args, kwargs)

    def move(tensor: Tensor) -> Tensor:
        constant = tensor._shard.aliases.constant
        return tensor if constant is None or tensor.dim() else _lift(constant, varying[0]._shard.aliases.lane, _here())

    args, kwargs = tree_map_only(Tensor, move, (args, kwargs))
    _scan([args, list(kwargs.values())], [], tensors := [], [], False)
    lane_for(op, tensors, args, kwargs)
    return dispatch(None, op, (Tensor,), args, kwargs)


def _special(facts: OpFacts, site: int, args: Any, kwargs: Any) -> Any:
    op = facts.op
    if facts.name == "detach" and type(args[0]) is Tensor:
        return _view(args[0]._shard, args[0])
    tensors: list[Any] = []
    _scan(args, [], tensors, [], False)
    if not any(type(tensor) is Tensor for tensor in tensors):
        if facts.name.startswith("lift_fresh"):
            return _lift(args[0], lane_of(active.mesh, active.stream), site)
        if facts.name in ("_local_scalar_dense", "item", "is_nonzero") or op.namespace == "profiler":
            return op(*args, **kwargs)
    lane = lane_for(op, tensors, args, kwargs)
    if facts.name.startswith("lift_fresh"):
        return args[0]
    constant = tensors[0]._shard.aliases.constant if facts.gives_value and len(tensors) == 1 else None
    if constant is not None and tensors[0].numel() == 1 and tensors[0].dtype is constant.dtype:
        return op(constant)
    packed = Packer((_run_op, (str(op), args, kwargs), {}))
    shards, call = [tensor._shard for tensor in packed.tensors], Call(str(op), packed.data)
    if active.block and not facts.gives_value:
        return lane.engine.issue(CALL, lane, site, shards, (), (), call)
    values = lane.engine.ask(lane, shards, call, lambda: op(*zeros_for(args), **kwargs))._result()
    if any(value != values[0] and (value == value or values[0] == values[0]) for value in values):
        raise RuntimeError(
            f"The ranks disagree on the value of {op}: the first have {values[:8]}. Read one rank's shard with "
            "inspect(tensor, **coordinates), or reduce() the tensor first."
        )
    return values[0]


def _run_op(name: str, args: Any, kwargs: Any) -> Any:
    return op_named(name)(*args, **kwargs)


def zeros_for(value: Any) -> Any:
    """Return what a fetch gives when there are no workers."""

    def zeros(leaf: Any) -> Any:
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu") if isinstance(leaf, Tensor) else leaf

    with locally():
        return tree_map(zeros, value)


def _lift(local: torch.Tensor, lane: Lane, site: int) -> Tensor:
    """Copy a local tensor to each rank."""
    with locally():
        data = Raw(local.nbytes)
        local = _over(local.dtype, local.shape, data).copy_(local.detach())
    shard = Shard(meta_of(Spec.of(local)), lane)
    issue_call(lane, site, _from_bytes, (local.dtype, tuple(local.shape)), shard, "torch.tensor", data)
    if not local.dim() and not active.block:
        shard.aliases.constant = local
    return wrap(shard)


def _over(dtype: torch.dtype, size: tuple[int, ...], data: Raw) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(size) if data else torch.empty(size, dtype=dtype, device="cpu")


def _from_bytes(dtype: torch.dtype, size: tuple[int, ...], data: Raw) -> torch.Tensor:
    return _over(dtype, size, data).clone()


def issue_call(
    lane: Lane, site: int, function: Callable[..., Any], args: Any, result: Shard, name: str, *raw: Raw
) -> None:
    """Have each rank make a shard from arguments that hold no tensor."""
    call = Call(name, Packer((function, args, {})).data, specs=(result.meta.spec,), raw=raw)
    lane.engine.room -= sum(map(len, raw)) // 4096
    lane.engine.issue(CALL, lane, site, (), [result], (), call)
