import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc.runtime.protocol.dealer import Dealer, DealtHost, DealtTask, Pace, Size, TaskNeeds

pytestmark = pytest.mark.quick

NEEDS = st.builds(
    TaskNeeds,
    cpus=st.sampled_from([0.5, 1, 2, 4]),
    gpus=st.sampled_from([0, 0, 0.1, 0.25, 1 / 3, 0.6, 1, 2]),
    mem=st.sampled_from([0, 300, 1000]),
    seconds=st.sampled_from([0, 60]),
    ranks=st.sampled_from([1, 1, 1, 2]),
)


def dealer_of(*sizes, **settings):
    dealer = Dealer(**settings)
    for size in sizes:
        dealer.add_host(DealtHost(size))
    return dealer


def add(dealer, count, pace=None, **needs):
    tasks = [DealtTask(TaskNeeds(**needs), pace or Pace()) for _ in range(count)]
    for task in tasks:
        dealer.add(task)
    return tasks


@given(st.lists(NEEDS, max_size=40), st.sampled_from([None, 1, 3]), st.integers(0, 1000))
def test_each_task_runs_once_and_no_host_is_overfilled(needs, most, seed):
    dice, pace = random.Random(seed), Pace()
    dealer = dealer_of(Size(4, 2, 1000), Size(8, 2, 2000), Size(2, 0, 500), most=most)
    pace.note(dice.choice([1e-5, 0.01, 10]))
    tasks = [DealtTask(one, pace) for one in needs]
    unsent, running, ran = tasks[::-1], [], []
    while len(ran) < len(tasks):
        for _ in range(min(dice.randrange(1, 8), len(unsent))):
            dealer.add(unsent.pop())
        running += dealer.deal(0)
        assert running, "nothing runs, though a task waits"
        assert len(running) <= (most or math.inf)
        used = Counter()
        for deal in running:
            assert len(deal.seats) == deal.needs.ranks
            assert {task.needs for task in deal.tasks} == {deal.needs}
            for host, gpus in deal.seats:
                assert len(set(gpus)) == math.ceil(deal.needs.gpus)
                used.update({(host, "cpus"): deal.needs.cpus, (host, "mem"): deal.needs.mem})
                used.update({(host, gpu): min(deal.needs.gpus, 1) for gpu in gpus})
        for (host, what), amount in used.items():
            assert amount <= (getattr(host.size, what) if isinstance(what, str) else what < host.size.gpus) + 1e-6
        dealer.release(deal := running.pop(dice.randrange(len(running))))
        kept = dice.randint(1, len(deal.tasks))
        ran += deal.tasks[:kept]
        dealer.give_back(deal.tasks[kept:])
    assert Counter(ran) == Counter(tasks)
    assert dealer.waiting == dealer.deals == 0


@pytest.mark.parametrize(
    ("small", "large"),
    [({}, {"cpus": 4}), ({"gpus": 0.25}, {"gpus": 2}), ({"mem": 200}, {"mem": 900}), ({}, {"cpus": 3, "ranks": 2})],
)
def test_an_endless_stream_of_small_tasks_does_not_starve_a_large_one(small, large):
    dealer = dealer_of(Size(4, 2, 1000), Size(4, 2, 1000))
    add(dealer, 8, **small)
    running, (wanted,) = dealer.deal(0), add(dealer, 1, **large)
    for _ in range(8):
        add(dealer, 2, **small)
        dealer.release(running.pop(0))
        running += dealer.deal(0)
    assert any(wanted in deal.tasks for deal in running)


def test_a_task_that_waits_for_a_gpu_leaves_the_other_cores_in_use():
    dealer = dealer_of(Size(8, 1))
    add(dealer, 5, gpus=1, cpus=2)
    add(dealer, 10)
    assert [deal.needs.gpus for deal in dealer.deal(0)] == [1, 0, 0, 0, 0]


def test_shares_fill_one_gpu_before_the_next():
    dealer = dealer_of(Size(64, 2))
    add(dealer, 25, gpus=0.1)
    assert [deal.seats[0][1] for deal in dealer.deal(0)] == [(0,)] * 10 + [(1,)] * 10


def test_a_task_keeps_off_a_host_that_ends_too_soon():
    dealer = Dealer()
    dealer.add_host(late := DealtHost(Size(1), ends_at=100))
    dealer.add_host(soon := DealtHost(Size(1), ends_at=60))
    add(dealer, 2, seconds=30)
    assert [deal.seats[0][0] for deal in dealer.deal(40)] == [late]
    add(dealer, 1)
    assert [deal.seats[0][0] for deal in dealer.deal(40)] == [soon]


@pytest.mark.parametrize(
    ("seconds", "waiting", "size"), [(None, 9000, 1), (1, 9000, 1), (0.011, 9000, 9), (0.011, 9, 2)]
)
def test_a_batch_fits_the_pace_and_shrinks_with_the_queue(seconds, waiting, size):
    dealer, pace = dealer_of(Size(2)), Pace()
    if seconds:
        pace.note(seconds)
    add(dealer, waiting, pace)
    assert len(dealer.deal(0)[0].tasks) == size


def test_a_retry_goes_to_another_host_and_losses_are_counted_apart():
    dealer, task, hosts = dealer_of(Size(1), Size(1)), DealtTask(TaskNeeds(), Pace(), retries=1, losses=2), []
    dealer.add(task)
    for is_lost, has_try in [(True, True), (False, True), (True, True), (True, False)]:
        (deal,) = dealer.deal(0)
        hosts.append(deal.seats[0][0])
        dealer.release(deal)
        assert dealer.retry(task, hosts[-1], is_lost) == has_try
    assert all(one is not other for one, other in itertools.pairwise(hosts))


def test_a_deal_looks_at_few_hosts_however_many_there_are():
    looks = []

    class Watched(DealtHost):
        def room(self, *args):
            looks.append(self)
            return super().room(*args)

    dealer = Dealer()
    for _ in range(500):
        dealer.add_host(Watched(Size(4, 1)))
    add(dealer, 2000, gpus=1)
    running = dealer.deal(0)
    looks.clear()
    for deal in running:
        dealer.release(deal)
        assert len(dealer.deal(0)) == 1
    assert len(looks) <= 2 * len(running)
