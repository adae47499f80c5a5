"""Preloading the real torch."""

import json

SCRIPT = """
import os
os.environ["OMP_NUM_THREADS"] = "2"
import random, sys
open("log", "a").close()
import numpy.random, torch
import report

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
unseeded = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()]
random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
was_there = "torch._dynamo" in sys.modules
if attempt >= 2:
    os.environ.update(TORCHDYNAMO_VERBOSE="1")
torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
loader = torch.utils.data.DataLoader(range(8), 4, shuffle=True, num_workers=1)
seeded = [random.random(), numpy.random.rand(), [batch.tolist() for batch in loader]]
report.finish(
    unseeded=unseeded, seeded=seeded, threads=torch.get_num_threads(), late=[was_there, torch._dynamo.config.verbose]
)
"""


def test_restarts_find_torch_loaded_as_the_script_would_have_it(job):
    results = job.run(SCRIPT, restarts=2)
    assert [len(set(column)) for column in zip(*(one["unseeded"] for one in results), strict=True)] == [6, 6, 6]
    assert len({json.dumps(one["seeded"]) for one in results}) == 1
    assert {one["threads"] for one in results} == {2}
    assert [one["late"] for one in results[::2]] == [[False, False], [True, False], [False, True]]
    assert "That uses none of --max-restarts" in job.done.stderr


def test_a_variable_that_only_a_restart_sets_reaches_torch_at_once(job):
    job.library(
        "torch/__init__", "default_generator = type('G', (), {'seed': int, 'get_state': lambda: memoryview(b'')})"
    )
    job.library("torch/_dynamo", "seen = os.environ.get('TORCH_LOGS')")
    script = """
        import os, random, torch, report
        random.seed(0)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            os.environ["TORCH_LOGS"] = "all"
        import torch._dynamo
        report.finish(seen=torch._dynamo.seen)
        """
    assert [one["seen"] for one in job.run(script)] == [None, None, "all", "all"]
    assert job.imports("torch") == 1
    assert "That uses none" not in job.done.stderr
