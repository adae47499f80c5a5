"""The actor API: meshes of hosts, procs and actors, and the ways to call them."""

from monarch_hpc.actor.calls.actor_mesh import ActorMesh
from monarch_hpc.actor.calls.declaration import Actor, concurrent_endpoint, endpoint
from monarch_hpc.actor.calls.endpoints import Accumulator, Endpoint, as_endpoint, send
from monarch_hpc.actor.calls.value_mesh import ValueMesh
from monarch_hpc.actor.instance import (
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
    shutdown_context,
    this_proc,
)
from monarch_hpc.actor.procs.bootstrap import BootstrapCommand, default_bootstrap_cmd
from monarch_hpc.actor.procs.host_mesh import HostMesh, this_host
from monarch_hpc.actor.procs.local import local_proc_mesh, proc_mesh
from monarch_hpc.actor.procs.monitor import ProcEvent
from monarch_hpc.actor.procs.proc_mesh import ProcMesh
from monarch_hpc.actor.procs.workers import (
    attach_to_workers,
    enable_transport,
    run_worker_loop_forever,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
)
from monarch_hpc.actor.settings import config
from monarch_hpc.actor.singletons import debug_controller, get_or_spawn_controller
from monarch_hpc.actor.telemetry import get_meter, span, traced
from monarch_hpc.config import ChannelTransport
from monarch_hpc.errors import ActorError, CallCancelled, DeadlockError, SupervisionError
from monarch_hpc.runtime.base.future import Future, returns_future
from monarch_hpc.runtime.calls.channel import Channel, Port, PortReceiver
from monarch_hpc.runtime.calls.reports import MeshFailure
from monarch_hpc.runtime.controller.controller import default_fault_hook as unhandled_fault_hook
from monarch_hpc.shape import Extent, Point, Shape, Slice

NDSlice = Slice
ActorMeshRef = ActorMesh

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "ActorMeshRef",
    "BootstrapCommand",
    "CallCancelled",
    "Channel",
    "ChannelTransport",
    "Context",
    "DeadlockError",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "NDSlice",
    "Point",
    "Port",
    "PortReceiver",
    "ProcEvent",
    "ProcMesh",
    "Shape",
    "Slice",
    "SupervisionError",
    "ValueMesh",
    "as_endpoint",
    "attach_to_workers",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "local_proc_mesh",
    "proc_mesh",
    "returns_future",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "span",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]
