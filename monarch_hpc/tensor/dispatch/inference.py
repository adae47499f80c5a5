"""What an op returns, mutates and aliases, as a run on fake tensors tells it."""

from __future__ import annotations

import contextlib
import math
import pickle
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.commands import Effect, Recipe, Spec, describe, fill_both, leaves
from monarch_hpc.tensor.engine.fakes import CUDA, Meta, OutputMeta, fake_mode, faking, meta_of
from monarch_hpc.torch_internals import fake_tensor, identity_of, schema_of, tree_map_only

_RECHECK_BYTES = 64 << 20
_FILLS = ("fill_", "full", "full_like", "scalar_tensor", "masked_fill_")
_UNSURE = (fake_tensor.DataDependentOutputException, fake_tensor.UnsupportedOperatorException)
_SLOW = re.compile("mm_?$|matmul|linear|einsum|conv|attention|rnn|linalg")
# Their real kernels give a result whose storage is larger than it needs.
_OVERALLOCATING = re.compile("(mse|smooth_l1|soft_margin)_loss$|binary_cross_entropy$")
_MISTYPED = ("addr", "huber_loss", "linspace", "logspace", "normal")  # Their fake kernels promote dtypes otherwise.
# On the CPU, their statistics have the dtype of their parameters. Their fake kernels give them that of the input.
_NORMS = re.compile("_?native_(batch|group|layer)_norm(_legit|_legit_no_training)?")
# Autograd tracks what these write, even if that is an integer tensor.
_PASSING_GRAD = re.compile("(.*fill|index_put|eq|ne|[lg][te]|_foreach_copy)_")
# Like views, these have one kernel for the shapes of all devices, which is several times as fast without fake tensors.
_SAME_EVERYWHERE = re.compile(
    "_unsafe_view|cat|sum|mean|(b|add)?mm|embedding(_dense_backward)?|(slice|select)_backward|constant_pad_nd"
    "|nll_loss_(for|back)ward|(_log)?_softmax(_backward_data)?"
)
_VALUE_OPS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_SPECIAL_OPS = (*_VALUE_OPS, "detach", "lift_fresh", "lift_fresh_copy", "_linalg_check_errors")


class OpFacts:
    def __init__(self, op: Any) -> None:
        if not isinstance(op, torch_internals.OP_TYPES):
            raise NotImplementedError(f"A mesh cannot run the operator {op}. Call it inside a remote() function.")
        self.op, self.name = op, schema_of(op).name.partition("::")[2]
        is_foreach = self.name.startswith("_foreach_")
        # The values of its numbers do not change its result's shape, so they need not be in the key of a plan.
        self.ignores_numbers = torch.Tag.pointwise in op.tags or self.name in _FILLS or is_foreach
        is_aten = op.namespace == "aten"
        self.is_pointwise = is_aten and torch.Tag.pointwise in op.tags and not schema_of(op).is_mutable
        self.needs_no_fakes = (
            is_aten and not schema_of(op).is_mutable and (op.is_view or bool(_SAME_EVERYWHERE.fullmatch(self.name)))
        )
        self.gives_value = self.name in _VALUE_OPS
        self.draws = torch.Tag.nondeterministic_seeded in op.tags or op.namespace not in ("aten", "prims")
        self.may_count = self.name in ("add_", "_foreach_add_")
        self.counts_writes = is_foreach  # Their kernels do, where others leave it to autograd.
        self.passes_grad = bool(_PASSING_GRAD.fullmatch(self.name))
        self.composite = torch_internals.composite_kernel(op)
        self.reads_grad_mode = self.name in ("mkldnn_rnn_layer", "lstm")  # It picks their kernel.
        self.is_special = self.name in _SPECIAL_OPS or op.namespace == "profiler"


@dataclass(slots=True)
class OpPlan:
    recipe: bytes
    outputs: list[OutputMeta]
    mutated: list[int]
    reshaped: tuple[int, ...]
    result: list[Any]  # A template whose slots are the inputs and then the outputs.
    is_simple: bool  # It returns its one output, and mutates nothing.
    effect: Effect
    returns_views: bool = False  # It mutates nothing, and returns an input or a view of one.
    bare_detail: tuple[bytes, tuple[()]] = field(init=False)  # Of a command with no numbers.

    def __post_init__(self) -> None:
        self.bare_detail = (self.recipe, ())


class Unpredictable(Exception):
    """Only the workers can tell the shape of an op's result."""


def infer(facts: OpFacts, args: list[Any], kwargs: dict[str, Any], metas: list[Meta], numbers: list[Any]) -> OpPlan:
    """Plan an op whose arguments have slots, as in a `Recipe`. Raise what local torch would."""
    op = facts.op

    def run(tensors: list[torch.Tensor]) -> Any:
        positional, named = fill_both(args, kwargs, [*tensors, *numbers])
        return op(*positional, **named)

    with faking():
        if facts.needs_no_fakes and len(devices := {meta.spec.device for meta in metas}) == 1 and not facts.composite:
            with contextlib.suppress(Exception):  # The way below words the error.
                inputs = [meta.spec.on_meta() for meta in metas]
                before, result = [tensor.untyped_storage() for tensor in inputs], run(inputs)
                if not _may_order_otherwise(facts, inputs, result):
                    return _plan(facts, args, kwargs, metas, inputs, before, result, devices.pop())
        sample = None
        is_probed = torch.Tag.pointwise in op.tags or (metas and facts.name in _MISTYPED)
        if is_probed and all(meta.spec.device == "cpu" for meta in metas):
            sample = _check_dtypes(run, metas, leaves(kwargs.get("out")))
        inputs = [meta.fake() for meta in metas]
        before = [tensor.untyped_storage() for tensor in inputs]
        try:
            with fake_mode():
                result = run(inputs)
                if facts.name in ("convolution", "convolution_backward") and inputs[0].is_meta:
                    result = _as_cudnn_lays_out(result, inputs[:2] if facts.name == "convolution" else inputs[1:3])
                elif _NORMS.fullmatch(facts.name) and metas[0].spec.device == "cpu":
                    result = (result[0], *(statistic.to(inputs[-1].dtype) for statistic in result[1:]))
        except Exception as error:
            is_dynamic = torch.Tag.dynamic_output_shape in op.tags and not isinstance(error, IndexError)
            if is_dynamic or isinstance(error, (fake_tensor.DynamicOutputShapeException, *_UNSURE)):
                raise Unpredictable from None
            if "on the same device" in str(error) or "two different devices" in str(error):
                raise RuntimeError(str(error).replace("meta", "cuda")) from None
            if isinstance(error, NotImplementedError) and "Meta" in str(error):  # Only a GPU has a kernel for it.
                if schema_of(op).returns:
                    raise Unpredictable from None
                return _plan(facts, args, kwargs, metas, inputs, before, None)
            if not _is_cheap(metas, args, kwargs):
                raise
            inputs = [meta.spec.zeros() for meta in metas]
            before = [tensor.untyped_storage() for tensor in inputs]
            result = _on_zeros(run, inputs)
        else:
            if isinstance(sample, torch.Tensor) and sample.dtype is not result.dtype:
                with fake_mode():
                    result = result.to(sample.dtype)
            is_unsure = _OVERALLOCATING.match(facts.name) or _may_order_otherwise(facts, inputs, result)
            if is_unsure and _is_cheap(metas, args, kwargs):
                with contextlib.suppress(Exception):  # Zeros do not suit every op.
                    zeros = [meta.spec.zeros() for meta in metas]
                    storages = [tensor.untyped_storage() for tensor in zeros]
                    result, inputs, before = _on_zeros(run, zeros), zeros, storages
        return _plan(facts, args, kwargs, metas, inputs, before, result)


def _may_order_otherwise(facts: OpFacts, inputs: list[torch.Tensor], result: Any) -> bool:
    """Given transposed inputs, many fake kernels lay a result out otherwise than the real ones do."""
    if facts.op.namespace != "aten" or facts.op.is_view or _SLOW.search(facts.name):
        return False
    is_dense = all(tensor.is_contiguous() for tensor in inputs) and facts.name != "ormqr"
    return not is_dense and any(isinstance(leaf, torch.Tensor) and leaf.dim() > 1 for leaf in leaves(result))


def _as_cudnn_lays_out(result: Any, operands: list[torch.Tensor]) -> Any:
    """On the meta device, a convolution forgets that its input or its weight has its channels last."""
    layouts = set(map(torch_internals.suggest_memory_format, operands)) - {torch.contiguous_format}
    if not layouts or operands[0].dtype is torch.float64 or not torch.backends.cudnn.enabled:
        return result
    layout = layouts.pop()
    return tree_map_only(torch.Tensor, lambda one: one.to(memory_format=layout) if one.dim() > 3 else one, result)


@contextlib.contextmanager
def _without_trace() -> Iterator[None]:
    """A real kernel that runs here draws no numbers from the controller's generator, and gives no warnings."""
    state = torch.default_generator.get_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.default_generator.set_state(state)


def _check_dtypes(run: Any, metas: list[Meta], outs: list[Any]) -> Any:
    """Fake kernels accept dtypes that the real ones refuse, so run the real one on one element."""
    has_elements = all(0 not in meta.spec.size for index, meta in enumerate(metas) if index not in outs)
    sizes = [[0] if index in outs else [int(has_elements)] * len(meta.spec.size) for index, meta in enumerate(metas)]
    samples = [torch.ones(size, dtype=meta.spec.dtype, device="cpu") for size, meta in zip(sizes, metas, strict=True)]
    with _without_trace():
        return run(samples)


def _is_cheap(metas: list[Meta], args: list[Any], kwargs: dict[str, Any]) -> bool:
    on_cpu = all(meta.spec.device == "cpu" for meta in metas) and kwargs.get("device") in (None, torch.device("cpu"))
    sizes = [math.prod(arg) for arg in args if type(arg) is list and all(type(item) is int for item in arg)]
    return on_cpu and sum(meta.spec.storage_bytes for meta in metas) + max(sizes, default=0) <= _RECHECK_BYTES


def _on_zeros(run: Any, inputs: list[torch.Tensor]) -> Any:
    """Ask the real kernel, which words its errors as users know them, and takes some inputs that the fake does not."""
    try:
        with _without_trace():
            return run(inputs)
    except Exception as error:
        raise error from None


def by_name(facts: OpFacts, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in schema_of(facts.op).arguments), args, strict=False)), **kwargs}


def _written(facts: OpFacts, args: list[Any], kwargs: dict[str, Any]) -> list[int]:
    if torch.Tag.inplace_view in facts.op.tags:
        return []
    schema = schema_of(facts.op).arguments
    given = by_name(facts, args, kwargs)
    names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
    updates = given.get("training", given.get("use_input_stats", facts.name == "batch_norm_update_stats"))
    if updates and "running_mean" in given and "running_mean" not in names:  # Most norms' schemas keep this quiet.
        names += ["running_mean", "running_var"]
    return [slot for name in names for slot in leaves(given.get(name)) if slot is not None]


def _plan(
    facts: OpFacts,
    args: list[Any],
    kwargs: dict[str, Any],
    metas: list[Meta],
    inputs: list[torch.Tensor],
    before: list[torch.UntypedStorage],
    result: Any,
    device: str = "",
) -> OpPlan:
    """`device` is the outputs', if they cannot tell."""
    mutated = _written(facts, args, kwargs)
    changing = [0] if torch.Tag.inplace_view in facts.op.tags or facts.name == "set_" else []
    changing = changing or [i for i in mutated if Spec.of(inputs[i])[:3] != metas[i].spec[:3]]
    slots = {id(inputs[index]): index for index in (*mutated, *changing)}
    if facts.composite:  # As `contiguous` does, it may return an input itself.
        slots = {id(tensor): index for index, tensor in enumerate(inputs)} | slots
    picks = []
    made: list[torch.Tensor] = []
    for index, leaf in enumerate(leaves(result)):
        if isinstance(leaf, torch.Tensor) and id(leaf) not in slots:
            slots[id(leaf)] = len(inputs) + len(made)
            picks.append(index)
            made.append(leaf)
    found = describe(made, inputs)
    storages = list(map(identity_of, before))
    for index in changing:
        storage = identity_of(inputs[index].untyped_storage())
        found.append((Spec.of(inputs[index]), storages.index(storage) if storage in storages else -1))
    found = [(spec._replace(device=device), source) for spec, source in found] if device else found
    specs = tuple(spec for spec, _ in found)

    def template(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [template(part) for part in value]
        return (slots[id(value)],) if isinstance(value, torch.Tensor) else value

    kwargs = {name: on_worker(value) for name, value in kwargs.items()}
    takes_dtype = any(argument.name == "dtype" and argument.kwarg_only for argument in schema_of(facts.op).arguments)
    if takes_dtype and not metas and len(specs) == 1:
        kwargs["dtype"] = specs[0].dtype
    args = list(map(on_worker, args))
    no_grad = facts.reads_grad_mode and not torch.is_grad_enabled()
    module = torch_internals.module_of(facts.op)
    recipe = Recipe(str(facts.op), module, args, kwargs, tuple(picks), tuple(changing), specs, None, no_grad)
    outputs = [OutputMeta(meta_of(spec), source) for spec, source in found]
    effect = _effect(facts, by_name(facts, args, kwargs), metas, outputs, bool(mutated))
    is_simple = isinstance(result, torch.Tensor) and bool(made) and not mutated and not changing
    sources = [output.source for output in outputs] + [slots.get(id(leaf), -1) for leaf in leaves(result)]
    returns_views = not (mutated or changing) and any(0 <= source < len(inputs) for source in sources)
    data = pickle.dumps(recipe, 5)
    return OpPlan(data, outputs, mutated, tuple(changing), [template(result)], is_simple, effect, returns_views)


def _effect(facts: OpFacts, named: dict[str, Any], metas: list[Meta], made: list[OutputMeta], writes: bool) -> Effect:
    specs = [meta.spec for meta in metas]
    if facts.draws and named.get("dropout_p", 0 if "attention" in facts.name else 1):
        if facts.op.namespace != "aten":
            return Effect.CALLS
        on_gpu = any(spec.device == "cuda" for spec in (*specs, *(output.meta.spec for output in made)))
        return Effect.DRAWS_ON_GPU if on_gpu and "randperm" not in facts.name else Effect.DRAWS
    if made and not writes and all(0 <= output.source < len(metas) for output in made):
        return Effect.VIEWS
    is_plain = facts.ignores_numbers and specs and all(spec.dtype.is_floating_point for spec in specs)
    return Effect.READS if is_plain else Effect.FLAGS


def on_worker(value: Any) -> Any:
    """Any GPU is the worker's own."""
    return torch.device("cuda") if isinstance(value, torch.device) and value.type in ("cuda", CUDA.type) else value
