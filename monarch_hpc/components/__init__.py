"""The TorchX component that describes a server: `torchx run THIS_FILE:host_mesh --meshes trainers:2:cpu.small`."""

# TorchX 0.7 reads a component's annotations at run time, and knows only `typing`'s spellings.
# ruff: noqa: UP006, UP035, UP045

import sys
from typing import TYPE_CHECKING, Any, Dict, List, Optional

from monarch_hpc.components.meshes import DEFAULT_MESH, DEFAULT_PORT, parse_meshes

if TYPE_CHECKING:
    from torchx.specs import AppDef
else:  # On Python 3.14, TorchX 0.7 cannot read a return annotation that is in quotes.
    AppDef = Any

_DEFAULT_MESHES = [f"{DEFAULT_MESH}:1:gpu.small"]


def host_mesh(
    image: str = "",
    meshes: List[str] = _DEFAULT_MESHES,
    env: Optional[Dict[str, str]] = None,
    port: int = DEFAULT_PORT,
    program: str = sys.executable,
) -> AppDef:
    """Describe a server: one role per mesh, and one daemon per host.

    Args:
        image: The roles' image, for schedulers that use one.
        meshes: Each is NAME:HOSTS or NAME:HOSTS:TYPE. TYPE is a named resource, or parts like cpu=4+gpu=2+mem=8G.
        env: Variables for the daemons and their procs.
        port: The port that each daemon tries first. If it is taken or 0, the daemon takes a free one.
        program: The Python interpreter of the daemons and their procs.
    """
    from monarch_hpc.components.jobspec import JobSpec  # Whoever imports a module of this package would pay for it.

    parsed = parse_meshes(meshes)
    by_mesh = {mesh.name: env or {} for mesh in parsed}
    return JobSpec("monarch", meshes=parsed, env=by_mesh, python=program, port=port, image=image).to_appdef()
