"""Threads and actors mix casts, calls and slices, while procs and hosts die and connections break.

For a long run: CHAOS_SECONDS=600 pytest -s --timeout 0 tests/runtime/test_chaos.py
"""

import itertools
import logging
import os
import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from kit import TRUST, Cable, Probe, notes, probes

from monarch_hpc.actor import Actor, SupervisionError, attach_to_workers, context, endpoint

pytestmark = pytest.mark.leak_check

HOSTS, PER_HOST = 3, 2
RANKS = range(HOSTS * PER_HOST)
PATIENCE = 120  # A wait that takes longer is a hang.


class Recorder(Actor):
    """Writes to a file, which outlives it."""

    def __init__(self, folder):
        self.rank = context().actor_instance.rank.rank
        self.log = os.open(folder / str(self.rank), os.O_WRONLY | os.O_CREAT)

    @endpoint
    def take(self, sender, number, size, payload):
        assert len(payload) == size
        os.write(self.log, f"{sender} {number}\n".encode())
        return self.rank, number

    @endpoint
    def pid(self):
        return os.getpid()


def talk(mesh, seed, seconds):
    """Send at random. Return each message's ranks and fate, and the ranks that are dead in the end."""
    logging.getLogger("monarch_hpc").setLevel(logging.ERROR)
    dice, flat, sent, futures = random.Random(seed), mesh.flatten("rank"), [], {}
    views = [(mesh, RANKS), *((mesh.slice(gpus=gpu), RANKS[gpu::PER_HOST]) for gpu in range(PER_HOST))]
    views += [(flat.slice(rank=slice(a, b)), RANKS[a:b]) for a, b in itertools.combinations(range(len(RANKS) + 1), 2)]

    def settle():
        for number, future in futures.items():
            try:
                assert future.get(PATIENCE).values() == [(rank, number) for rank in sent[number][0]]
                sent[number][1] = "answered"
            except SupervisionError:
                sent[number][1] = "error"
        futures.clear()

    end = time.monotonic() + seconds
    while time.monotonic() < end:
        (view, ranks), size = dice.choice(views), dice.choices([0, 50_000, 400_000], [200, 3, 1])[0]
        message = (seed, len(sent), size, memoryview(bytearray(size)) if size > 100_000 else bytes(size))
        if dice.random() < 0.5:
            view.take.broadcast(*message)
        else:
            futures[len(sent)] = view.take.call(*message)
        sent.append([ranks, "cast"])
        if dice.random() < 0.02:
            settle()
    settle()
    return sent, {rank for rank in RANKS if flat.slice(rank=rank).pid.call_one().exception(PATIENCE)}


def check(folder, stories, killed, counts):
    for rank in RANKS:
        heard = defaultdict(list)
        for line in notes(folder / str(rank)):
            sender, number = map(int, line.split())
            heard[sender].append(number)
        for sender, (sent, dead) in stories.items():
            assert dead <= killed
            assert heard[sender] == sorted(set(heard[sender])), "repeated, or out of order"
            fates = {number: fate for number, (ranks, fate) in enumerate(sent) if rank in ranks}
            assert set(heard[sender]) <= set(fates), "sent to another rank"
            for number in set(fates).difference(heard[sender]):
                is_after_death = rank in dead and number > max(heard[sender][-1:], default=-1)
                assert fates[number] == "error" or (fates[number] == "cast" and is_after_death), "lost"
                counts["not delivered, and the sender had an error"] += 1
            counts["delivered"] += len(heard[sender])


def test_every_message_arrives_once_and_in_order_or_its_sender_gets_an_error(workers, faults, tmp_path):
    counts, local = Counter(), probes()
    cables = [Cable(workers.start()) for _ in range(HOSTS)]
    daemons = list(workers.processes)
    end = time.monotonic() + float(os.environ.get("CHAOS_SECONDS", 0))
    for round in itertools.takewhile(lambda round: round < 3 or time.monotonic() < end, itertools.count()):
        dice, folder, killed = random.Random(round), tmp_path / str(round), set()
        folder.mkdir()
        hosts = attach_to_workers(workers=[cable.url for cable in cables], ca=TRUST)
        mesh = hosts.spawn_procs({"gpus": PER_HOST}).spawn("recorder", Recorder, folder)
        actors = [local, hosts.slice(hosts=0).spawn_procs().spawn("talker", Probe).get()]
        pids = mesh.pid.call().get().values()
        seeds = range(10 * round, 10 * round + 5)
        with ThreadPoolExecutor(3) as pool:
            talks = [actor.run.call_one(talk, mesh, seed, 3) for actor, seed in zip(actors, seeds, strict=False)]
            talks += [pool.submit(talk, mesh, seed, 3) for seed in seeds[2:]]
            for step in range(12):
                time.sleep(dice.random() / 3)
                if step == 9 and round % 8 == 2:
                    daemons[-1].kill()
                    killed.update(RANKS[-PER_HOST:])
                    counts["hosts killed"] += 1
                elif step in (5, 7) and round % 4 and (rank := dice.choice(RANKS)) not in killed:
                    os.kill(pids[rank], signal.SIGKILL)
                    killed.add(rank)
                    counts["procs killed"] += 1
                else:
                    dice.choice(cables).cut()
                    counts["cuts"] += 1
            stories = {seed: story.result(2 * PATIENCE) for seed, story in zip(seeds, talks, strict=True)}
        check(folder, stories, killed, counts)
        counts.update(rounds=1, sent=sum(len(sent) for sent, _ in stories.values()))
        hosts.stop().get(PATIENCE)
        if daemons[-1].poll() is not None:
            cables[-1].close()
            cables[-1], daemons[-1] = Cable(workers.start()), workers.processes[-1]
    for cable in cables:
        cable.close()
    print(dict(counts))
    assert counts["delivered"]
    assert counts["not delivered, and the sender had an error"]
