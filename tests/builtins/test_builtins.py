"""The remote functions for logging and seeding."""

import logging

import torch
from tensors import tools
from tensors.tools import draws, on_ranks

import monarch_hpc as monarch
from monarch_hpc.builtins import log
from monarch_hpc.builtins import random as seeds


def test_logging(mesh):
    def listen():
        handler = logging.Handler()
        handler.emit = lambda record: tools.note((record.levelname, record.getMessage().rpartition("] ")[2]))
        log.logger.addHandler(handler)

    on_ranks(listen)
    log.set_logging_level_remote(logging.WARNING)
    log.log_remote("rank %d", mesh.process_idx())
    log.log_remote("hidden", level=logging.INFO)
    log.set_logging_level_remote(logging.INFO)
    log.log_remote("shown", level=logging.INFO)
    assert on_ranks(tools.take_notes)[3] == [("WARNING", "rank 3"), ("INFO", "shown")]


def test_seeding(mesh):
    with monarch.no_mesh.activate():
        expected = [torch.rand((), generator=torch.Generator().manual_seed(6 ^ rank)).item() for rank in range(4)]
    seeds.set_manual_seed_remote(6, mesh.process_idx())
    assert draws() == expected
    for reseed in (seeds.seed_remote, seeds.random_seed_remote):
        seeds.set_manual_seed_remote(6)
        state = seeds.get_rng_state_remote()
        reseed()
        assert len(set(draws())) == 4
        seeds.set_rng_state_remote(state)
        assert draws() == expected[:1] * 4
