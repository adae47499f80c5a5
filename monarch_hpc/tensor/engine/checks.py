"""The rules for using distributed tensors, and the errors that explain them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.engine.shards import MeshStream, Shard, aliases_of, mesh_stream_of, spec_of
from monarch_hpc.torch_internals import tree_map

_ADVICE = {
    "LOCAL_TENSOR": "is an ordinary tensor. Bring it to the mesh with tensor.to(device) there, or "
    "work on it inside `with no_mesh.activate():`.",
    "WRONG_MESH": "is on another mesh than the first tensor. Copy it over with to_mesh().",
    "WRONG_STREAM": "is not on the active stream. Activate its stream, or borrow it with stream.borrow().",
    "DROPPED": "cannot be used any more. Drop it later. It is dropped at:",
    "BORROWED": "is lent to another stream. Drop the borrow first. It is borrowed at:",
    "MUTATING_BORROW": "would be mutated while a borrow shares it. Drop the borrow first, or write through a mutable "
    "one. It is borrowed at:",
    "NOT_A_VIEW": "would be a view in local torch, but is a copy, since its 0-d index may differ between ranks. So "
    "neither may be written while it is in use. Write with `tensor[index] = value`, or clone() it. It is indexed at:",
    "REQUIRES_GRAD": "requires grad, but this records no autograd. Use detach(), torch.no_grad() or @grad_function.",
}
Problems = dict[int, tuple[str, int]]  # By the id of each bad tensor: the code, and the site of the cause or 0.


class _Shown(str):
    __repr__ = str.__str__


def misuse(name: Any, args: Any, kwargs: Any, problems: Problems) -> TypeError:
    def show(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        mark = f" <- {problems[id(value)][0]}" if id(value) in problems else ""
        return _Shown(f"{str(value.dtype)[6:]}{list(value.shape)}{mark}")

    shown = [repr(tree_map(show, arg))[:200] for arg in args]
    shown += [f"{key}={repr(tree_map(show, arg))[:200]}" for key, arg in kwargs.items()]
    lines = [f"{name}({', '.join(shown)})"]
    for code, site in dict.fromkeys(problems.values()):
        lines.append(f"{code}: the marked argument {_ADVICE[code]}\n{call_sites.text(site)}".rstrip())
    active.misuse = "\n".join(lines)
    return TypeError(active.misuse)


def check_offset(tensor: Any, reader: str) -> None:
    if spec_of(tensor).has_unknown_offset:
        raise RuntimeError(
            f"{reader} needs the place of a distributed tensor in its storage, but a 0-d index that may differ between "
            "ranks has picked this one. Use its clone(), or inspect()."
        )


def is_recorded(*inputs: Any) -> bool:
    """Say whether autograd would record an op on these."""
    return torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in inputs)


def refuse_inference_grad(name: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Autograd skips an op with only inference tensors, so the steps inside its kernel decide what is tracked."""
    is_skipped = torch.is_grad_enabled() and all(one.is_inference() for one in tensors)
    if is_skipped and any(one.requires_grad for one in tensors) and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{name} cannot track a distributed tensor that was made in inference mode and requires grad. "
            "Use no_grad(), or its detach().clone()."
        )


def refuse_integer_grad(op: Any, targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Plain torch would go on with an integer tensor that requires grad, whose views fail on a subclass."""
    if is_recorded(*values) and not all(one.is_floating_point() or one.is_complex() for one in targets):
        raise RuntimeError(f"{op} would make a distributed tensor of integers require grad. detach() the value.")


def mesh_stream_for(
    name: Any,
    tensors: Sequence[Any],
    args: Any = None,
    kwargs: Any = None,
    mutated: Collection[int] = (),
    no_grad: bool = False,
) -> MeshStream:
    """Return the mesh stream on which an op on these tensors runs, if it may."""
    problems: Problems = {}
    mesh = next((aliases_of(tensor).mesh_stream.mesh for tensor in tensors if hasattr(tensor, "_shard")), active.mesh)
    for index, tensor in enumerate(tensors):
        shard: Shard | None = getattr(tensor, "_shard", None)
        if shard is None:
            problems[id(tensor)] = "LOCAL_TENSOR", 0
        elif barred := shard.aliases.no_read or (index in mutated and shard.aliases.no_write):
            problems[id(tensor)] = barred
        elif shard.aliases.mesh_stream.mesh is not mesh:
            problems[id(tensor)] = "WRONG_MESH", 0
        elif shard.aliases.mesh_stream.stream is not active.stream:
            problems[id(tensor)] = "WRONG_STREAM", 0
        elif no_grad and tensor.requires_grad and torch.is_grad_enabled():
            problems[id(tensor)] = "REQUIRES_GRAD", 0
    if problems:
        raise misuse(name, tensors if args is None else args, kwargs or {}, problems)
    return mesh_stream_of(mesh, active.stream)
