"""The tree of relays, in simulation, at sizes where it has several levels."""

import pickle
import random
import runpy

import pytest
from shell import REPO

from monarch_hpc.runtime.protocol import tree

pytestmark = pytest.mark.quick

Cluster = runpy.run_path(str(REPO / "scripts/benchmarks/simulate_casts.py"))["Cluster"]


def run(cluster):
    while cluster.step():
        pass


def test_the_controllers_messages_do_not_grow_with_the_hosts():
    costs = []
    for hosts in (128, 2048):
        cluster = Cluster(hosts, 2, distinct=True)
        cluster.cast(1)
        run(cluster)
        assert {rank: pickle.loads(body) for rank, body in cluster.answers.items()} == {n: n for n in range(2 * hosts)}
        costs.append(cluster.cost["messages"])
    assert costs[0] == costs[1]


@pytest.mark.parametrize("seed", range(30))
def test_a_cast_reaches_every_live_host_whichever_relays_die(seed, monkeypatch):
    monkeypatch.setattr(tree, "FAN_OUT", 3)
    dice, cluster = random.Random(seed), Cluster(40, 2)
    cluster.cast(1)
    cluster.step()
    dead = dice.sample(range(40), 6)
    for index in dead:
        for _ in range(dice.randrange(20)):
            cluster.step()
        del cluster.relays[cluster.group.hosts[index]]
    for index in dead * len(dead):  # Each relay learns of a death when it has waited for that host.
        run(cluster)
        for relay in cluster.relays.values():
            relay.on_host_lost(cluster.group.hosts[index])
    run(cluster)
    assert cluster.called >= {rank for rank in range(80) if rank // 2 not in dead}
