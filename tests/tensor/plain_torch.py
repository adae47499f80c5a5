"""A script that prints what has changed about plain torch after each step in the life of an engine."""

import importlib
import json
import logging
import pkgutil
import sys
import warnings
from types import FunctionType

import torch
import torch._dynamo  # Any optimizer imports it, and it patches torch.
import torch.distributed.nn
import torch.nn.attention
import torch.utils.checkpoint
import torch.utils.flop_counter
from torch.utils import _pytree

import monarch_hpc as monarch

KEYS = ("BackendSelect", "AutogradMeta", "AutogradCUDA", "AutogradCPU", "CPU")
# The watch on the script's random draws, and the guards that keep tensors of an exited engine from emptying a file.
STAY = ("BackendSelect", "torch.save", "serialization.save", "ScriptModule.save", "ScriptModule.save_to_buffer")


def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and not name.startswith(("torch.ops", "torch.classes")):
            for attribute, value in list(vars(module).items()):
                found[f"{name}.{attribute}"] = value
                if issubclass(type(value), type):
                    found.update({f"{name}.{attribute}.{key}": one for key, one in vars(value).items()})
    found = {name: value for name, value in found.items() if callable(value) or hasattr(type(value), "__get__")}
    return {name: value.__code__ if type(value) is FunctionType else value for name, value in found.items()}


def behaviour():
    def product(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return x @ x

    with warnings.catch_warnings(record=True) as caught, torch.autocast("cuda", torch.bfloat16):
        amp = [
            torch.is_autocast_enabled("cuda"),
            torch.amp.GradScaler().is_enabled(),
            torch._C._is_any_autocast_enabled(),
        ]
    meta = torch.ones(1, 1, 2, 8, device="meta", requires_grad=True)
    kernels = [torch.nn.functional.dropout(meta), torch.nn.functional.scaled_dot_product_attention(meta, meta, meta)]
    return {
        "amp": [amp, [str(warning.message) for warning in caught]],
        "kernels": [one.grad_fn.name() for one in kernels],
        "scripted": torch.jit.script(product)(torch.ones(1, 1)).dtype,
        "keys": [repr(torch._C._dispatch_tls_local_include_set()), repr(torch._C._dispatch_tls_local_exclude_set())],
        "filters": list(warnings.filters),
        "pytrees": [kind for kind in _pytree.SUPPORTED_NODES if not kind.__module__.startswith("monarch_hpc")],
    }


def settings():
    levels = {name: logging.getLogger(name).level for name in logging.root.manager.loggerDict if "torch" in name}
    registered = {key: set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in KEYS}
    return {**{name: level for name, level in levels.items() if level}, **registered}


def differences(before, after):
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


def changes():
    now = attributes()
    replaced = [name for name, value in plain.items() if now.get(name) is not value]
    added = [name for name in now.keys() - plain.keys() if "monarch_hpc" in str(getattr(now[name], "co_filename", ""))]
    return sorted(replaced + added) + differences(plain_settings, settings())


if __name__ == "__main__":
    behaviour()
    plain_behaviour, plain, plain_settings = behaviour(), attributes(), settings()
    for name in monarch._LAZY:
        getattr(monarch, name)
    for package in ("monarch_hpc.tensor", "monarch_hpc.simulator", "monarch_hpc.builtins"):
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    from monarch_hpc import memory, profiler, random  # noqa: F401

    steps = {"imported": changes() + differences(plain_behaviour, behaviour())}
    with monarch.local_mesh(gpus_per_host=1) as mesh:
        with mesh.activate(), torch.autocast("cuda"):
            monarch.inspect(torch.randn(2, requires_grad=True).sum())
        steps["running"] = differences(plain_behaviour, behaviour())
    steps["exited"] = changes() + differences(plain_behaviour, behaviour())
    steps["exited"] = [name for name in steps["exited"] if not name.endswith(STAY)]
    print(json.dumps(steps))
