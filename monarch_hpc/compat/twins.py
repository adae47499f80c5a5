"""The objects that only Monarch's programs need. `paths.py` says where each appears."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from monarch_hpc import config
from monarch_hpc.actor import PortReceiver, context, get_meter
from monarch_hpc.actor.calls.endpoints import PlainMethod
from monarch_hpc.actor.instance import Identity
from monarch_hpc.actor.telemetry import Counter
from monarch_hpc.extension.meshes import owned_procs
from monarch_hpc.runtime.calls.context import current_if_started
from monarch_hpc.runtime.execution import exporting
from monarch_hpc.shape import Mesh

CreatorInstance, MeshTrait, NotAnEndpoint, RankedPortReceiver = Identity, Mesh, PlainMethod, PortReceiver
UpDownCounter, METER = Counter, get_meter()
get_active_proc_meshes, reload_config_from_env = owned_procs, config.read_variables


class _context:
    """Like a `ContextVar`. Libraries ask it whether this process uses the runtime yet."""

    @staticmethod
    def get(default: Any = None) -> Any:
        return context() if current_if_started() else default


class _IsEndpoint(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return inspect.isfunction(instance) and hasattr(instance, "_monarch_endpoint")


class EndpointProperty(metaclass=_IsEndpoint):
    """Libraries find a class's endpoints with `isinstance(attribute, EndpointProperty)`."""

    def __class_getitem__(cls, parameters: object) -> type:
        return cls


def has_tensor_engine() -> bool:
    return importlib.util.find_spec("torch") is not None


def rdma_supported() -> bool:
    from monarch_hpc import rdma

    return rdma.is_available()


def kill_and_confirm(server_handle: str, timeout_after_kill: float = 300) -> None:
    """Like `kill`, with a longer wait for the nodes to be free."""
    from monarch_hpc.launch import commands
    from monarch_hpc.launch.servers import lifecycle
    from monarch_hpc.launch.store import status

    commands.kill(server_handle)
    if (server := status.find(server_handle).server).owns_job:
        lifecycle.wait_for_job(server, lambda job: job.outcome, timeout_after_kill)


async def setup_env_for_distributed(proc_mesh: Any, *args: Any, **kwargs: Any) -> None:
    """The older name of `setup_torch_elastic_env_async`."""
    from monarch_hpc.spmd import setup_torch_elastic_env_async

    await setup_torch_elastic_env_async(proc_mesh, *args, **kwargs)


def _parametrized(keys: Sequence[str], rows: Iterable[Sequence[Any]]) -> Callable[[Any], Any]:
    import pytest

    cases = [pytest.param(dict(zip(keys, row, strict=True)), id="-".join(map(str, row))) for row in rows]

    def decorate(test: Any) -> Any:
        is_async = inspect.iscoroutinefunction(test)

        def run(*args: Any, _settings: dict[str, Any], **kwargs: Any) -> Any:
            return exporting.inside(lambda: config.configured(**_settings), test, is_async)(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            return await run(*args, **kwargs)

        wrapper, own = functools.wraps(test)(run_async if is_async else run), inspect.signature(test)
        extra = inspect.Parameter("_settings", inspect.Parameter.KEYWORD_ONLY)
        vars(wrapper)["__signature__"] = own.replace(parameters=[*own.parameters.values(), extra])
        return pytest.mark.parametrize("_settings", cases)(wrapper)

    return decorate


def parametrize_config(**config_options: Iterable[Any]) -> Callable[[Any], Any]:
    """Have pytest run a test under every combination of these settings' values."""
    ordered = [sorted(values, key=repr) for values in config_options.values()]  # Workers of xdist must agree.
    return _parametrized(list(config_options), itertools.product(*ordered))


def parametrize_config_pointwise(**config_options: Sequence[Any]) -> Callable[[Any], Any]:
    """Have pytest run a test under the first value of each setting, then under the second, and so on."""
    return _parametrized(list(config_options), zip(*config_options.values(), strict=True))
