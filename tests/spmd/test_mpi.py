import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from kit import ask, procs

from monarch_hpc.actor import ActorError, SupervisionError
from monarch_hpc.spmd import setup_mpi

pytestmark = [
    pytest.mark.leak_check,
    pytest.mark.skipif(not list(importlib.metadata.distributions(name="mpich")), reason="needs mpich"),
]


def place_and_sum(name="COMM_WORLD"):
    from mpi4py import MPI

    world = getattr(MPI, name)
    return world.rank, world.allreduce(1)


def test_a_world_of_one_is_an_error_unless_it_is_meant():
    place = procs(gpus=2)
    assert ask(place, place_and_sum, "COMM_SELF") == [(0, 1)] * 2
    with pytest.raises(ActorError, match=r"MPI.COMM_WORLD does not span.*setup_mpi"):
        ask(place, place_and_sum)
    with pytest.raises(ActorError, match="MPI has already started"):
        setup_mpi(place)
    setup_mpi(place, span=False)
    assert ask(place, place_and_sum) == [(0, 1)] * 2
    assert ask(procs(), place_and_sum) == [(0, 1)]


@pytest.mark.parametrize("size", [1, 2])
def test_procs_that_die_after_importing_mpi_leave_no_memory_behind(size, faults):
    def load():
        importlib.import_module("mpi4py.MPI")
        return re.findall(r"/dev/shm/mpich\w+", Path("/proc/self/maps").read_text())[0]

    place = procs(gpus=size)
    files = ask(place, load)
    with pytest.raises(SupervisionError):
        ask(place, os._exit, 1)
    assert not [file for file in files if os.path.exists(file)]


def test_programs_that_a_proc_starts_are_no_silent_worlds_of_one():
    native = f"import ctypes; print(ctypes.CDLL('{sys.prefix}/lib/libmpi.so.12').MPI_Init(None, None))"
    python = "from mpi4py import MPI; print('imported', flush=True); print(MPI.COMM_WORLD.size)"

    def run(code, *launcher):
        done = subprocess.run([*launcher, sys.executable, "-c", code], capture_output=True, text=True)
        return done.stdout, done.returncode != 0 and "setup_mpi" in done.stderr

    first = procs(gpus=2).slice(gpus=0)
    assert ask(first, run, native) == [("", True)]
    assert ask(first, run, python) == [("imported\n", True)]
    assert ask(first, run, python, f"{sys.prefix}/bin/mpiexec", "-n", "2")[0][0].count("2") == 2
    setup_mpi(first, span=False)
    assert ask(first, run, native) + ask(first, run, python) == [("0\n", False), ("imported\n1\n", False)]


def test_each_view_can_be_a_world(workers):
    place = workers.attach(2).spawn_procs({"gpus": 3})
    setup_mpi(place.slice(gpus=0))
    setup_mpi(place.slice(gpus=slice(1, 3)))
    assert ask(place, place_and_sum) == [(0, 2), (0, 4), (1, 4), (1, 2), (2, 4), (3, 4)]
    assert ask(place, lambda: re.findall(r"/dev/shm/mpich\w+\n", Path("/proc/self/maps").read_text())) == [[]] * 6
    assert ask(place, lambda: [name for name in os.environ if "PMI" in name]) == [["PMI_PORT"]] * 6


def test_a_death_in_a_collective_fails_the_call_and_new_procs_start_again(faults):
    def die_or_sum():
        from mpi4py import MPI

        return os._exit(1) if MPI.COMM_WORLD.rank else place_and_sum()

    setup_mpi(place := procs(gpus=2))
    with pytest.raises(SupervisionError):
        ask(place, die_or_sum)
    setup_mpi(place := place.respawn().get())
    assert ask(place, place_and_sum) == [(0, 2), (1, 2)]


def test_an_mpi_that_cannot_span_is_named():
    def pretend():
        import mpi4py

        from monarch_hpc.runtime.base.imports import when_imported

        when_imported(f"{mpi4py.__name__}.MPI", lambda mpi: setattr(mpi, "get_vendor", lambda: ("Open MPI", (5,))))

    place = procs(gpus=2)
    ask(place.slice(gpus=1), pretend)
    with pytest.raises(ActorError, match=r"Open MPI, which cannot span.*pip install mpich"):
        setup_mpi(place)
    assert ask(place, place_and_sum, "COMM_SELF") == [(0, 1)] * 2


def test_a_script_may_import_mpi_at_its_top(sh):
    script = sh.script("""
        from mpi4py import MPI
        from monarch_hpc.actor import ActorError, this_host
        from monarch_hpc.spmd import setup_mpi

        world = MPI.COMM_WORLD

        class Solver(Actor):
            @endpoint
            def total(self, with_mpi):
                return world.allreduce(1, MPI.SUM) if with_mpi else 0

        plain, joined = (this_host().spawn_procs({"gpus": 2}) for _ in range(2))
        setup_mpi(joined)
        plain, joined = (procs.spawn("solvers", Solver) for procs in (plain, joined))
        print(plain.total.call(False).get().values(), joined.total.call(True).get().values())
        try:
            plain.total.call(True).get()
        except ActorError as error:
            print(error.exception)
    """)
    assert sh.run(sys.executable, script).stdout.startswith("[0, 0] [2, 2]\nMPI.COMM_WORLD does not span")
