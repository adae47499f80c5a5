"""A server and its meshes as users see them, and their place in a TorchX AppDef."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torchx.specs import AppDef, AppState

from monarch_hpc.components.meshes import DEFAULT_PORT, UNSET, metadata_key, metadata_of, needs_of, parse_mesh
from monarch_hpc.keywords import aliases
from monarch_hpc.launch.store.status import Status
from monarch_hpc.runtime.base.network import get_sockaddr


@dataclass
class MeshSpec:
    name: str
    num_hosts: int
    host_type: str = UNSET
    gpus: int = -1
    transport: str = "tcp"
    port: int = DEFAULT_PORT
    hostnames: list[str] = field(default_factory=list)
    state: AppState = AppState.UNSUBMITTED
    image: str = UNSET

    def __post_init__(self) -> None:
        self._bound: list[str] = []  # Where a live server's daemons listen: `port` is only their first choice.

    def server_addrs(self, transport: str | None = None, port: int | None = None) -> list[str]:
        """Return the address of each host's daemon."""
        if (transport or self.transport) != "tcp":
            raise ValueError(f"Unsupported transport {transport or self.transport!r}. Only tcp reaches a mesh.")
        if self._bound and port is None:
            return [url.replace("://", "!") for url in self._bound]
        return [f"tcp!{get_sockaddr(hostname, port or self.port)}" for hostname in self.hostnames]


@dataclass
class ServerSpec:
    name: str
    state: AppState
    meshes: list[MeshSpec]
    scheduler: str
    namespace: str = ""
    ui_url: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def server_handle(self) -> str:
        return f"{self.scheduler}://{self.namespace}/{self.name}"

    @property
    def is_running(self) -> bool:
        return self.state == AppState.RUNNING

    def get_mesh_names(self) -> list[str]:
        return [mesh.name for mesh in self.meshes]

    def get_mesh_spec(self, mesh_name: str) -> MeshSpec:
        for mesh in self.meshes:
            if mesh.name == mesh_name:
                return mesh
        raise ValueError(f"Mesh {mesh_name!r} not found in {self.server_handle}, which has {self.get_mesh_names()}.")

    def host0(self, mesh_name: str) -> str:
        """Return the name of the mesh's first host."""
        hostnames = self.get_mesh_spec(mesh_name).hostnames
        if not (self.is_running and hostnames):
            raise RuntimeError(f"{self.server_handle} is {self.state} and has no hosts. server_ready() waits for them.")
        return hostnames[0]

    def to_json(self) -> dict[str, Any]:
        meshes = {
            one.name: {"host_type": one.host_type, "hosts": one.num_hosts, "gpus": one.gpus, "hostnames": one.hostnames}
            for one in self.meshes
        }
        names = {"name": self.name, "server_handle": self.server_handle}
        link = {"ui_url": self.ui_url} if self.ui_url else {}
        return {**names, **link, "state": self.state.name, "meshes": meshes}


@aliases(text="mesh_spec_str")
def mesh_spec_from_str(mesh_spec_str: str) -> MeshSpec:
    mesh = parse_mesh(mesh_spec_str)
    return MeshSpec(mesh.name, mesh.hosts, mesh.host_type, needs_of(mesh.host_type).gpu)


def tag_as_metadata(mesh_spec: MeshSpec, appdef: AppDef) -> None:
    appdef.metadata.update(metadata_of(mesh_spec.name, mesh_spec.host_type, mesh_spec.gpus, mesh_spec.transport))


def mesh_spec_from_metadata(appdef: AppDef, mesh_name: str) -> MeshSpec | None:
    for role in appdef.roles:
        if role.name == mesh_name:
            return MeshSpec(
                name=mesh_name,
                num_hosts=role.num_replicas,
                host_type=appdef.metadata.get(metadata_key(mesh_name, "host_type"), UNSET),
                gpus=int(appdef.metadata.get(metadata_key(mesh_name, "gpus"), -1)),
                transport=appdef.metadata.get(metadata_key(mesh_name, "transport"), "tcp"),
                port=role.port_map.get("mesh", DEFAULT_PORT),
                image=role.image,
            )
    return None


def server_spec(status: Status) -> ServerSpec:
    """Describe a server. Its `name` is its id, as in the handle; the name that the user gave is in `metadata`."""
    state, record, hosts = AppState[status.state], status.record, status.hosts
    meshes = []
    for mesh in record.layout():
        own = [host for host in hosts.hosts if host.mesh == mesh.name] if hosts else []
        spec = mesh_spec_from_str(str(mesh))
        spec.state, spec.port, spec.image = state, record.port, record.image
        spec.hostnames, spec._bound = [host.hostname for host in own], [host.url for host in own]
        if own:
            spec.port = int(own[0].url.rpartition(":")[2])
            spec.gpus = spec.gpus if spec.gpus >= 0 else own[0].gpus
        meshes.append(spec)
    details = {
        "job_name": record.name,
        "reason": status.explain() if status.state == "FAILED" and not hosts else status.reason,
        "ranks_from": hosts and hosts.ranks_from,
        "why_not_mpi": hosts and hosts.why_not_mpi,
        "log": record.log,
    }
    metadata = {key: value for key, value in details.items() if value}
    return ServerSpec(status.server.id, state, meshes, status.server.scheduler, metadata=metadata)
