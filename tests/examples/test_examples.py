import re
import sys

import pytest
from shell import EXAMPLES
from training import assert_trained

pytestmark = pytest.mark.leak_check


def test_recover_ends_with_the_weights_of_an_undisturbed_run(sh, tmp_path):
    options = ["--steps", 25, "--kill-at", 14, "--save", tmp_path / "weights"]
    done = sh.run(sys.executable, EXAMPLES / "recover.py", *options)
    assert re.findall(r"lost rank (\d) .* step (\d+)", done.stdout) == [("1", "10")]
    assert "SIGKILL" in done.stderr
    assert_trained(25, tmp_path / "weights")


def test_sweep_survives_a_killed_worker(sh):
    calm, hurt = (sh.run(sys.executable, EXAMPLES / "sweep.py", "--trials", 20, *more) for more in ([], ["--kill"]))
    assert calm.stdout.startswith("20 trials")
    assert calm.stdout.splitlines()[0] == hurt.stdout.splitlines()[0]
    assert "SIGKILL" in hurt.stderr


def test_the_sweep_on_a_pool_reuses_its_results(sh):
    first, second = (sh.run(sys.executable, EXAMPLES / "sweep_pool.py", "--results", "out") for _ in range(2))
    assert first.stdout.startswith("20 trials. The best is Result(loss=0.0")
    assert second.stdout == first.stdout
    assert "reused 21 results" in second.stderr


def test_the_reward_of_rl_loop_rises(sh):
    output = sh.monarch(
        "run", "--mesh", "learners:1", "--mesh", "generators:1", EXAMPLES / "rl_loop.py", "--rounds", 25
    )
    first, *_, last = map(float, re.findall(r"reward +([\d.]+)", output))
    assert first < 40
    assert last > 120
