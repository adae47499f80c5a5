"""A command keeps 20 frames, of which few are the engine's."""

import pytest
import torch

import monarch_hpc as monarch
from monarch_hpc.simulator import CommandHistory, Simulator, messages


def deep_in(function, depth=30):
    return deep_in(function, depth - 1) if depth else function()


@pytest.mark.parametrize(
    ("issue", "count"),
    [
        (lambda x: x.mesh.rank("gpu"), 20),
        (lambda x: x.reduce("gpu"), 19),
        (lambda x: monarch.remote(torch.neg, propagate=torch.neg)(x), 19),
    ],
)
def test_a_command_other_than_an_op_keeps_the_users_frames(tmp_path, issue, count):
    sim = Simulator(hosts=1, gpus=2, simulate_mode="command_history", command_history_path=tmp_path / "history.pkl")
    with sim.mesh.activate():
        x = torch.ones(2)
        deep_in(lambda: issue(x))
    sim.mesh.exit()
    work = [one for one in CommandHistory.load(tmp_path / "history.pkl").commands if isinstance(one.msg, messages.Work)]
    assert len(work[-1].origin.frames) == count
