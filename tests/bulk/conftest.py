import pytest
from kit import TRUST, Cable, procs

from monarch_hpc.actor import attach_to_workers


@pytest.fixture(params=["one host", "two hosts", "firewall"])
def place(request, workers):
    """Two procs. Behind the firewall, their hosts can open no port but the daemon's."""
    if request.param == "one host":
        return procs(rank=2)
    if request.param == "two hosts":
        return workers.attach(2).spawn_procs().flatten("rank")
    taken = workers.start().rpartition(":")[2]
    attach_to_workers(workers=workers.urls, ca=TRUST).get()
    urls = [workers.start(MONARCH_PORTS=f"{taken}-{taken}") for _ in range(2)]
    return attach_to_workers(workers=urls, ca=TRUST).spawn_procs().flatten("rank")


@pytest.fixture
def cable(workers):
    cable = Cable(workers.start())
    yield cable
    cable.close()
