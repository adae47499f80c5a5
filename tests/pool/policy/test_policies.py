import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc.extension.dealing import Dealer, DealtHost, DealtTask, Pace, Size, TaskNeeds
from monarch_hpc.launch.slurm.sizes import NodeSize, parse_sizes
from monarch_hpc.pool.policy.growth import Backoff, HostOffer, Limits, plan, shortfall
from monarch_hpc.pool.policy.health import Health

pytestmark = pytest.mark.quick

OFFER = HostOffer(Size(4, 2, 1000), 100)


def busy_pool(hosts, tasks, most=None, ends_at=math.inf, **needs):
    dealer = Dealer(most)
    for _ in range(hosts):
        dealer.add_host(DealtHost(OFFER.size, ends_at))
    for _ in range(tasks):
        dealer.add(DealtTask(TaskNeeds(**needs), Pace()))
    dealer.deal(0)
    return dealer, dict.fromkeys(dealer.hosts, 0)


@pytest.mark.parametrize(
    ("pool", "jobs"),
    [
        (busy_pool(0, 0), 0),
        (busy_pool(0, 1), 1),
        (busy_pool(0, 9), 3),
        (busy_pool(2, 9), 3),
        (busy_pool(2, 8), 2),
        (busy_pool(0, 1000), 8),
        (busy_pool(0, 1000, most=5), 2),
        (busy_pool(0, 5, gpus=1), 3),
        (busy_pool(0, 8, gpus=0.5), 2),
        (busy_pool(1, 1, ranks=6), 2),
        (busy_pool(1, 1, ends_at=10, seconds=50), 2),
    ],
)
def test_a_pool_asks_only_for_what_its_hosts_cannot_cover(pool, jobs):
    assert plan(*pool, OFFER, Limits(0, 8), 0) == ([], jobs)


def test_a_host_with_too_little_time_makes_way_for_a_fresh_one():
    dealer, idle = busy_pool(1, 1, ends_at=10, seconds=50)
    assert plan(dealer, idle, OFFER, Limits(0, 1), 0) == (list(idle), 1)


@given(st.integers(0, 6), st.integers(0, 30), st.integers(0, 3), st.sampled_from([59, 61]), st.sampled_from([1, 7]))
def test_only_hosts_that_have_long_been_of_no_use_are_released(hosts, tasks, least, now, ranks):
    dealer, idle = busy_pool(hosts, tasks, ranks=ranks)
    spare, jobs = plan(dealer, idle, OFFER, Limits(least, 6, 60), now)
    assert least <= jobs <= 6
    assert jobs >= hosts - len(spare)
    assert not any(host.deals for host in spare)
    unused = 0 if dealer.waiting or now < 60 else sum(not host.deals for host in idle)
    assert len(spare) == min(unused, max(hosts - least, 0))


@pytest.mark.parametrize(
    ("needs", "lack"),
    [
        ({"cpus": 4, "gpus": 2, "mem": 1000, "seconds": 100, "ranks": 3}, ""),
        ({"cpus": 5}, "5 CPUs, but no host has more than 4"),
        ({"gpus": 3}, "3 GPUs, but no host has more than 2"),
        ({"mem": 1024}, "1024 MiB of memory, but no host has more than 1000"),
        ({"seconds": 120}, "00:02:00 of time, but no host has more than 00:01:40"),
        ({"ranks": 13}, "13 ranks, but all the hosts together have room for 12"),
    ],
)
def test_a_shortfall_names_its_resource(needs, lack):
    assert shortfall(TaskNeeds(**needs), [OFFER._replace(hosts=3)]) == lack


def test_jobs_that_fail_together_count_once_and_the_pause_doubles():
    backoff = Backoff()
    for node in "abc":
        backoff.on_failure(0, f"no module on {node}", [node], 10)
    assert (backoff.is_hopeless, backoff.may_submit(10.9), backoff.may_submit(11)) == (False, False, True)
    backoff.on_failure(11, "again", [], 20)
    assert (backoff.is_hopeless, backoff.may_submit(21.9), backoff.may_submit(22)) == (False, False, True)
    backoff.on_failure(22, "again", [], 30)
    assert (backoff.is_hopeless, backoff.first_error, backoff.nodes) == (True, "no module on a", set("abc"))


def simulate(fails, hosts=3, tasks=300):
    """A task takes a second, or no time if it fails. Return the failures of each host, and those found broken."""
    dealer, pace, running, now = Dealer(), Pace(), [], 0.0
    health, names, failures, broken = Health(dealer), {DealtHost(Size(2)): name for name in range(hosts)}, Counter(), []
    for host in names:
        dealer.add_host(host)
    for _ in range(tasks):
        dealer.add(DealtTask(TaskNeeds(), pace))
    while dealer.waiting or running:
        health.review(now := now + 0.01)
        for deal in dealer.deal(now):
            has_failed = fails(names[deal.seats[0][0]], deal.tasks[0].number)
            running.append((now + (not has_failed), has_failed, deal))
        for entry in [entry for entry in running if entry[0] <= now]:
            running.remove(entry)
            _, has_failed, deal = entry
            dealer.release(deal)
            host, task = deal.seats[0][0], deal.tasks[0]
            failures[names[host]] += has_failed
            if not has_failed:
                health.on_success(host, task)
            elif health.on_failure(host, task, now):
                broken.append(names[host])
                dealer.remove_host(host)
                health.forget(host)
    return +failures, broken, now


def test_a_host_that_fails_all_at_once_eats_few_tasks_and_is_found():
    failures, broken, _ = simulate(lambda host, task: host == 1)
    assert broken == [1]
    assert failures[1] <= 8


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize(
    "is_bad", [lambda task: True, lambda task: 100 <= task < 150, lambda task: task % 3 == 0, lambda task: task % 7 > 0]
)
def test_tasks_that_fail_anywhere_break_no_host_and_hardly_slow_the_rest(is_bad, hosts):
    failures, broken, seconds = simulate(lambda host, task: is_bad(task), hosts)
    assert not broken
    assert failures.total() == sum(map(is_bad, range(300)))
    assert seconds < (300 - failures.total()) / 2 / hosts + 10


def test_sinfo_gives_the_largest_of_each_resource_in_a_partition():
    text = "cpu*|128|(null)|256000|2-00:00:00\ngpu|32|gpu:a100:4(S:0-1),lscratch:9|64000+|4:00:00\n"
    text += "gpu|48|gpu:h100:2,gpu:1g.5gb:4|32000|4:00:00\nlong|8|gpu:1|1000|infinite\n"
    assert parse_sizes(text, "") == (128, 0, 256000, 172800)
    assert parse_sizes(text, "gpu") == (48, 6, 64000, 14400)
    assert parse_sizes(text, "gpu,long") == (48, 6, 64000, math.inf)
    assert parse_sizes(text, "other") == NodeSize()
