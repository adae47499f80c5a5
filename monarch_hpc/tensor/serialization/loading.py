"""Checkpoints under a mesh. The script reads them as it would locally, and then their tensors move to the ranks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from monarch_hpc.tensor.base import call_sites
from monarch_hpc.tensor.base.active import active
from monarch_hpc.tensor.base.patches import Changes, replacing, wrapping
from monarch_hpc.tensor.dispatch.activation import Activation, no_mesh
from monarch_hpc.tensor.rewrites.storages import upload_storage
from monarch_hpc.tensor.serialization.holders import Downloads, is_local, move_to_mesh, uploaded
from monarch_hpc.tensor.serialization.rerouting import patching_library, rerouting
from monarch_hpc.tensor.values.tensor import Tensor, hooks_of, set_hooks


def _load(load: Callable[..., Any], /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_safetensors = isinstance(f, str | os.PathLike) and str(f).endswith(".safetensors")
    if active.mesh is None or is_safetensors or call_sites.here() in call_sites.in_codec:
        return load(f, map_location, *args, **kwargs)
    on_gpu = set()

    def restore(storage: Any, location: str) -> Any:
        """What belongs on a GPU stays on the script's CPU until it goes to the workers'."""
        if callable(map_location):
            if (chosen := map_location(storage, location)) is not None:
                return chosen
        elif map_location is not None:
            location = map_location.get(location, location) if isinstance(map_location, dict) else str(map_location)
        if not location.startswith("cuda"):
            return torch.serialization.default_restore_location(storage, location)
        on_gpu.add(storage)
        return storage

    def device_of(storage: Any) -> Any:
        return "cuda" if storage in on_gpu else storage.device

    with no_mesh.activate():
        value = load(f, restore, *args, **kwargs)
    if torch.is_storage(value):  # `pickle` loads a tensor's storage this way.
        return upload_storage(value, device_of)
    return move_to_mesh(value, device_of)


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if active.mesh is None:
        return original(*args, **kwargs)
    device = _one_device(kwargs.pop("device_map", None))
    with no_mesh.activate(), torch.device("cpu"):
        if state := kwargs.get("state_dict"):  # The model may take these very tensors.
            fetch = Downloads("from_pretrained")
            kwargs["state_dict"] = {k: fetch(v) if isinstance(v, Tensor) else v.detach() for k, v in state.items()}
        model = original(*args, **kwargs, **({"device_map": device} if device == "meta" else {}))
    return move_to_mesh(model, lambda storage: device)


def _one_device(device_map: Any) -> str:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device_map is None:
        return torch.empty(0).device.type
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    place = places.pop()
    if places or place == "disk":
        raise NotImplementedError(
            f"Under a mesh, each rank has the whole model on one device, so device_map cannot be {device_map}. Give "
            '"cuda" or "cpu", and move parts to other meshes with to_mesh().'
        )
    return "cuda" if isinstance(place, int) else torch.device(place).type


def _patch_transformers(module: Any) -> Any:
    original = module.PreTrainedModel.from_pretrained.__func__
    patched = functools.wraps(original)(functools.partial(_from_pretrained, original))
    return replacing(module.PreTrainedModel, "from_pretrained", classmethod(patched))


def _module_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    """Without `assign`, torch copies the tensors, which works from local ones too."""

    @functools.wraps(load)
    def load_state_dict(self: torch.nn.Module, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if assign:
            held = [*self.parameters(), *self.buffers()]
            state_dict = _beside(held, state_dict, None if any(map(is_local, held)) else active.mesh)
        return load(self, state_dict, strict, assign)

    return load_state_dict


def _module_moving(move: Callable[..., Any]) -> Callable[..., Any]:
    """A module from before the mesh keeps its parameters, so their ties and its optimizer still hold."""

    @functools.wraps(move)
    def to(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if active.mesh is not None:
            with no_mesh.activate():
                grads = [(one, one.grad) for one in self.parameters() if is_local(one) and one.grad is not None]
                hooks = [(one, hooks_of(one)) for one in self.parameters() if is_local(one)]
            move_to_mesh([one for one in (*self.parameters(), *self.buffers()) if not torch.nn.parameter.is_lazy(one)])
            for parameter, grad in grads:
                parameter.grad = uploaded(grad)
            for parameter, registered in hooks:
                set_hooks(parameter, registered)
        return move(self, *args, **kwargs)

    return to


def _beside(tensors: list[Any], value: Any, otherwise: Any = None) -> Any:
    """Return a value with its local tensors on the mesh of the first distributed one among some."""
    mesh = next((tensor.mesh for tensor in tensors if isinstance(tensor, Tensor)), otherwise)
    if mesh is None:
        return value
    with Activation(mesh):
        return uploaded(value)


def _optimizer_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> Any:
        if not any(isinstance(one, Tensor) for group in self.param_groups for one in group["params"]):
            return load(self, state_dict)
        state, groups = dict(state_dict["state"]), list(state_dict["param_groups"])
        for index, (own, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
            groups[index] = _beside(own["params"], saved)
            for parameter, key in zip(own["params"], saved["params"], strict=False):
                if key in state:
                    state[key] = _beside([parameter], state[key])
        return load(self, {**state_dict, "state": state, "param_groups": groups})

    return load_state_dict


def _scheduler_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    """Its state has tensors if the learning rate is one."""

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> Any:
        groups = self.optimizer.param_groups if hasattr(self, "optimizer") else ()
        return load(self, _beside([group.get("lr") for group in groups], state_dict))

    return load_state_dict


def _loads_own_state(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "load_state_dict" in vars(kind)


_SCHEDULERS = filter(_loads_own_state, vars(lr_scheduler).values())
CHANGES = Changes(
    while_running=[
        lambda: rerouting(torch.serialization.load, _load),
        wrapping(torch.nn.Module, "load_state_dict", _module_loading),
        *(wrapping(torch.nn.Module, name, _module_moving) for name in ("to", "cuda")),
        wrapping(Optimizer, "load_state_dict", _optimizer_loading),
        *(wrapping(kind, "load_state_dict", _scheduler_loading) for kind in _SCHEDULERS),
        lambda: patching_library("transformers.modeling_utils", _patch_transformers),
    ]
)
