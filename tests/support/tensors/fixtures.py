"""The tests of one file share four procs and one engine."""

import contextlib

import pytest

import monarch_hpc as monarch
from monarch_hpc.actor import this_host


@pytest.fixture(scope="module")
def procs():
    started = this_host().spawn_procs({"gpus": 4})
    yield started.flatten("all").split(all=("dp", "tp"), tp=2)
    started.stop().get(60)


@pytest.fixture(scope="module")
def engine(procs):
    mesh = monarch.spawn_tensor_engine(procs)
    yield mesh
    with contextlib.suppress(monarch.RemoteException):  # Some tests leave failures unread.
        mesh.exit()


@pytest.fixture
def mesh(engine):
    """The active mesh, dp x tp."""
    with engine.activate():
        yield engine
