"""Guards for libraries that assume that their process is a whole program, or that `mpirun` has started it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from monarch_hpc.runtime import snapshots
from monarch_hpc.runtime.base import imports, system

_MPI = "mpi4py.MPI"
# MPICH and its relatives start as a world of one unless they are told of a launcher. They fail on this one, and print
# it. A real launcher's PMI_FD comes first, and no name with spaces is sent to a name server.
_NO_LAUNCHER = "MPI, which would be rank 0 of 1 in each proc. See monarch_hpc.spmd.setup_mpi, or unset PMI_PORT:0"
_OF_A_LAUNCHER = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID"}


class _MpiGuard:
    def __init__(self) -> None:
        self.real_world: Any = None  # `COMM_WORLD`, once a stand-in has taken its place.
        self.is_world_allowed = False


_mpi_guard = _MpiGuard()


def guard(mesh_size: int) -> None:
    """Call this in a new proc. It imports nothing."""
    if mesh_size > 1:
        os.environ.update(snapshots.startup_path(os.environ), PMI_PORT=_NO_LAUNCHER)
        imports.when_imported(_MPI, _hide_world, letting_mpi_start)
    else:
        imports.when_imported(_MPI, _unlink_memory)
    _skip_lightnings_probe()
    for package in ("lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning"):
        imports.when_imported(f"{package}.strategies.launchers.subprocess_script", _refuse_lightnings_ranks)


def at_startup() -> None:
    """A Python that a proc has started may import mpi4py as the proc may."""
    if os.environ.get("PMI_PORT") != _NO_LAUNCHER:
        return
    if _OF_A_LAUNCHER.isdisjoint(os.environ):
        imports.when_imported(_MPI, _hide_world, letting_mpi_start)
        _skip_lightnings_probe()
    else:
        del os.environ["PMI_PORT"]
        if "PMI_FD" in os.environ and "PMI_SIZE" in os.environ:
            check_mpi_world(int(os.environ["PMI_SIZE"]))


def check_mpi_world(size: int) -> None:
    """Once mpi4py has started MPI, see that it has heeded `PMI_FD`. Open MPI makes each rank a world of its own."""

    def check(mpi: Any) -> None:
        if mpi.Is_initialized():
            if mpi.COMM_WORLD.size != size:
                raise RuntimeError(
                    f"mpi4py uses {mpi.get_vendor()[0]}, which has made a world of {mpi.COMM_WORLD.size} and not of "
                    f"{size}. Install MPICH with `pip install mpich`, and set MPI4PY_LIBMPI to its libmpi.so if you "
                    "have several."
                )
            mpi.COMM_WORLD.Barrier()  # All ranks have mapped its shared memory then.
            system.unlink_shared_memory(os.getpid(), system.MPICH_MEMORY)

    imports.when_imported(_MPI, check)


@contextlib.contextmanager
def letting_mpi_start() -> Iterator[None]:
    """Within this block, MPI may start in a proc whose mesh has several."""
    is_guarded = _lift_guard()
    try:
        yield
    finally:
        if is_guarded:
            os.environ["PMI_PORT"] = _NO_LAUNCHER


def _lift_guard() -> bool:
    return os.environ.get("PMI_PORT") == _NO_LAUNCHER and bool(os.environ.pop("PMI_PORT"))


def allow_worlds_of_one() -> None:
    """Let this proc, and each program that it starts, be an MPI world of its own."""
    _lift_guard()
    reveal_mpi_world()


def reveal_mpi_world() -> None:
    """Give `COMM_WORLD` back, now that the program has said what it should be."""
    _mpi_guard.is_world_allowed = True
    if _mpi_guard.real_world is not None:
        vars(sys.modules[_MPI])["COMM_WORLD"] = _mpi_guard.real_world


def _unlink_memory(mpi: Any) -> None:
    """A proc that is killed would leave it on the host. In a world of one, no other rank needs its name."""
    if mpi.Is_initialized() and mpi.COMM_WORLD.size == 1:
        system.unlink_shared_memory(os.getpid(), system.MPICH_MEMORY)


def _hide_world(mpi: Any) -> None:
    """MPI would make each proc rank 0 of 1. Only a use of that is an error, since many modules merely import it."""
    _unlink_memory(mpi)
    if _mpi_guard.is_world_allowed:
        return
    world = mpi.COMM_WORLD
    names = {name for name in dir(world) if not name.startswith("_")}

    class World(mpi.Intracomm):
        """To native code, this is the null communicator, which MPI refuses."""

        def __getattribute__(self, name: str) -> Any:
            if name not in names:
                return super().__getattribute__(name)
            if _mpi_guard.is_world_allowed:
                return getattr(world, name)
            raise RuntimeError(
                "MPI.COMM_WORLD does not span this proc mesh, so each proc would be rank 0 of 1. Right after "
                "spawn_procs, call monarch_hpc.spmd.setup_mpi(procs) to make the mesh one MPI world, or "
                "setup_mpi(procs, span=False) to give each proc and each program that it starts its own."
            )

        def __bool__(self) -> bool:
            return True

        def __eq__(self, other: object) -> bool:
            return self is other

        def __ne__(self, other: object) -> bool:
            return self is not other

        def __hash__(self) -> int:
            return id(self)

        def __reduce__(self) -> str:
            return "COMM_WORLD"

    World.__module__ = _MPI
    if _mpi_guard.real_world is None:
        _mpi_guard.real_world = world
    mpi.COMM_WORLD = World()


def _skip_lightnings_probe() -> None:
    """Every `Trainer` starts MPI to ask for the world's size. `setup_torch_elastic_env` gives it its ranks instead."""

    def skip(module: Any) -> None:
        module.MPIEnvironment.detect = staticmethod(lambda: False)

    for fabric in ("lightning.fabric", "lightning_fabric"):
        imports.when_imported(f"{fabric}.plugins.environments.mpi", skip)


def _refuse_lightnings_ranks(module: Any) -> None:
    """It would run the controller's whole script again for each further device."""
    launch = module._SubprocessScriptLauncher._call_children_scripts

    def launch_only_this(launcher: Any) -> None:
        if launcher.num_processes > 1:
            raise RuntimeError(
                f"Lightning would start {launcher.num_processes} ranks by running your script again. Spawn a proc for "
                "each device and call monarch_hpc.spmd.setup_torch_elastic_env(procs), or pass devices=1."
            )
        launch(launcher)

    module._SubprocessScriptLauncher._call_children_scripts = launch_only_this
