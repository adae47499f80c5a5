"""The one description of a job, and its views: TorchX's `AppDef`, and the command that runs on the job's nodes.

Users have saved scripts that hold that command, and AppDefs. So whatever an earlier version wrote must still be read.
Every daemon imports this, so TorchX loads only when an `AppDef` is made.
"""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from monarch_hpc.components import meshes
from monarch_hpc.components.flags import Flags, parse_flags
from monarch_hpc.components.meshes import DEFAULT_MESH, SPARES, UNSET, MeshRequest, format_meshes, parse_meshes
from monarch_hpc.components.options import parse_time
from monarch_hpc.errors import UsageError

if TYPE_CHECKING:
    import argparse

    from torchx.specs import AppDef, Role

# With `-m`, Python itself would import a `types.py` of the working directory before any of our code could object.
CWD_LAST = "import sys; sys.path.sort(key=lambda entry: not entry)"
_LAUNCH = ("-c", f"{CWD_LAST}; import monarch_hpc.launch.__main__")
_LAUNCH_AS_MODULE = ("-m", "monarch_hpc.launch")  # What scripts and AppDefs from version 0.1.0 say.
_NODE_OPTIONS = ("interface", "ports", "notice", "log_dir")  # Those that the command has flags for.
_ENV_VARIABLE = "MONARCH_MESH_ENV"
_CONTROLLER = "monarch/controller"  # The key in an AppDef's metadata that says who drives the server, in JSON.


class BatchScript(NamedTuple):
    """A controller that runs inside the job. Of the processes on the nodes, only the one that runs it has the parts."""

    command: Sequence[str] = ()
    snapshot: str = ""  # The archive of its project.
    path: Sequence[str] = ()  # Folders to import from, which version 0.1.0 gave in place of an archive.


@dataclass(frozen=True)
class JobSpec:
    """A server to start. On its way to a scheduler, its meshes are laid out and its options get the site's defaults."""

    name: str
    scheduler: str | None = None  # None: the nodes already held, or else this machine.
    meshes: Sequence[MeshRequest] = ()
    spares: int = 0  # Those that are not yet among the meshes.
    options: Mapping[str, Any] = field(default_factory=dict)  # By the keys of `-cfg`.
    env: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # By mesh.
    python: str = sys.executable
    port: int = 0
    image: str = ""
    script: BatchScript | None = None
    leased: bool = False  # It ends when the process that started it stops renewing the lease.
    lease: str = ""  # The path of that lease, if it shares one with other jobs.
    handle: str = ""  # Known beforehand, unless sbatch gives the id.

    @property
    def hosts(self) -> int:
        return sum(mesh.hosts for mesh in self.meshes)

    @property
    def flags(self) -> Flags:
        """The sbatch flags that the user adds, replaces or removes."""
        return parse_flags(self.options.get("sbatch", ""))

    @property
    def notice(self) -> float | None:
        return parse_time(self.options["notice"]) if "notice" in self.options else None

    def laid_out(self) -> JobSpec:
        """Return it with all its meshes: one of one host if the user named none, and then the spares."""
        named = list(self.meshes) or [MeshRequest(DEFAULT_MESH, 1)]
        spares = [MeshRequest(SPARES, self.spares, named[0].host_type)] if self.spares else []
        layout = parse_meshes(map(str, named + spares))
        for mesh in layout:  # Even where the type means nothing, a mistake should show before the cluster.
            meshes.needs_of(mesh.host_type)
        return replace(self, meshes=layout, spares=0)

    def to_appdef(self) -> AppDef:
        """Return one role per mesh. TorchX keeps the scheduler and the options beside an AppDef, not in it."""
        from torchx import specs

        meshes.parse_count(str(self.port), "The port", most=65535)
        app, flags = specs.AppDef(self.name), [f"--meshes={format_meshes(self.meshes)}", f"--port={self.port}"]
        for mesh in self.meshes:
            needs = meshes.needs_of(mesh.host_type)
            place = f"{specs.macros.app_id}/{mesh.name}/{specs.macros.replica_id}"
            role = specs.Role(
                name=mesh.name,
                image=self.image,
                entrypoint=self.python,
                args=[*_LAUNCH, *flags, "serve", f"--replica={place}"],  # Only TorchX's own schedulers run these.
                env=dict(self.env.get(mesh.name, {})),
                num_replicas=mesh.hosts,
                resource=specs.Resource(cpu=needs.cpu, gpu=needs.gpu, memMB=needs.mem),
                port_map={"mesh": self.port},
            )
            app.roles.append(role)
            app.metadata.update(meshes.metadata_of(mesh.name, mesh.host_type, needs.gpu))
        if self.script or self.leased:
            parts = zip(("script", "snapshot", "script_path"), self.script or (), strict=False)
            shared = {"lease": self.lease} if self.lease else {}
            app.metadata[_CONTROLLER] = json.dumps({**dict(parts), "leased": self.leased, **shared})
        return app

    @classmethod
    def from_appdef(cls, app: AppDef, scheduler: str, options: Mapping[str, str]) -> JobSpec:
        if not app.roles:
            raise UsageError("The AppDef has no roles. Make one with components.host_mesh(meshes=[...]).")
        first, controller = app.roles[0], json.loads(app.metadata.get(_CONTROLLER, "{}"))
        for role in app.roles:
            if tuple(role.args[:2]) not in (_LAUNCH, _LAUNCH_AS_MODULE) or role.entrypoint != first.entrypoint:
                raise UsageError(f"The role {role.name!r} must run a mesh's daemon, as from one call of host_mesh().")
        command, snapshot = controller.get("script"), controller.get("snapshot", "")
        return cls(
            name=app.name,
            scheduler=scheduler,
            meshes=parse_meshes(str(mesh_of_role(app, role)) for role in app.roles),
            options=options,
            env={role.name: role.env for role in app.roles},
            python=first.entrypoint,
            port=first.port_map.get("mesh", 0),
            image=first.image,
            script=BatchScript(command, snapshot, controller.get("script_path", [])) if command else None,
            leased=controller.get("leased", False),
            lease=controller.get("lease", ""),
        )

    def to_argv(self) -> list[str]:
        """Return the nodes' command, up to its verb. Other users can read it, so it has neither `env` nor `setup`."""
        settings = {
            "server": self.handle,
            "name": self.name,
            "meshes": format_meshes(self.meshes),
            "port": self.port,
            "image": self.image,
            "lease": self.lease,
            **{key.replace("_", "-"): self.options.get(key) for key in _NODE_OPTIONS},
        }
        switches = {"batch": self.script, "leased": self.leased, "rerun": "requeue" in self.flags}
        return [
            *shlex.split(self.options.get("wrapper", "")),
            self.options.get("python", self.python),
            *_LAUNCH,
            *(f"--{key}={value}" for key, value in settings.items() if value),
            *(f"--{key}" for key, on in switches.items() if on),
        ]

    def script_verb(self) -> list[str]:
        """Return the rest of the command that runs the script."""
        assert self.script
        path = [f"--path={folder}" for folder in self.script.path]
        return ["script", f"--snapshot={self.script.snapshot}", *path, "--", *self.script.command]

    def variables(self) -> dict[str, str]:
        """Return what the nodes' command gets in its environment."""
        return {_ENV_VARIABLE: json.dumps(self.env)} if any(self.env.values()) else {}

    def network_variables(self) -> dict[str, str]:
        """Return the variables by which other processes on a node listen where its daemon does."""
        return {f"MONARCH_{key.upper()}": self.options[key] for key in ("interface", "ports") if key in self.options}

    @classmethod
    def from_argv(cls, args: argparse.Namespace, environ: MutableMapping[str, str]) -> JobSpec:
        """Return what a node knows of its job, from what `argv_parser` has read. `environ` loses the `variables`."""
        options = {key: value for key in _NODE_OPTIONS if (value := getattr(args, key))}
        command = args.command[args.command[:1] == ["--"] :]
        return cls(
            name=args.name,
            meshes=parse_meshes(args.meshes),
            options=options | ({"sbatch": "--requeue"} if args.rerun else {}),
            env=json.loads(environ.pop(_ENV_VARIABLE, "{}")),
            port=args.port,
            image=args.image,
            script=BatchScript(command, args.snapshot, args.path) if args.batch or args.verb == "script" else None,
            leased=args.leased,
            lease=args.lease,
            handle=args.server,
        )


def argv_parser() -> argparse.ArgumentParser:
    import argparse  # A controller imports this file too.

    parser = argparse.ArgumentParser(
        prog="python -m monarch_hpc.launch",
        description="What a server's script runs: `begin`, `serve` on every host, and `script` for a controller in the "
        "job or else `end`.",
    )
    parser.add_argument("--server", default="", help="the handle, if the server is not a SLURM job of its own")
    parser.add_argument("--name", default="monarch")
    parser.add_argument("--meshes", required=True, help="NAME:HOSTS[:TYPE],... in the order of their ranks")
    parser.add_argument("--port", type=int, default=0, help="the port to try first")
    for key in ("image", "lease", *_NODE_OPTIONS):
        parser.add_argument(f"--{key.replace('_', '-')}", default="")
    parser.add_argument("--batch", action="store_true", help="the controller runs in the job")
    parser.add_argument("--leased", action="store_true", help="end when the owner stops renewing the lease")
    parser.add_argument("--rerun", action="store_true", help="run again whenever SLURM requeues the job")
    parser.set_defaults(replica=None, command=[], snapshot="", path=[])
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("begin").add_argument("--log", default="")
    verbs.add_parser("serve").add_argument("--replica", metavar="APP/MESH/INDEX", help="where TorchX gives the rank")
    verbs.add_parser("end").add_argument("status", type=int, help="that of srun")
    script = verbs.add_parser("script")
    script.add_argument("--snapshot", default="", help="the archive of the project as it was submitted")
    script.add_argument("--path", action="append", default=[], help="a folder to import from, in scripts from 0.1.0")
    script.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def mesh_of_role(app: AppDef, role: Role) -> MeshRequest:
    """Return the role as a mesh. Its resource counts, since users change that after `host_mesh`."""
    host_type = app.metadata.get(meshes.metadata_key(role.name, "host_type"), UNSET)
    asked = (role.resource.cpu, role.resource.gpu, role.resource.memMB)
    if meshes.needs_of(host_type)[:3] != asked:
        parts = [f"{key}={value}" for key, value in zip(("cpu", "gpu", "mem"), asked, strict=True) if value >= 0]
        host_type = "+".join(parts) or UNSET
    return MeshRequest(role.name, role.num_replicas, host_type)
