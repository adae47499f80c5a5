"""Debugging batch jobs from the login node."""

import re
import shlex
import sys

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

PAUSING = """
    from monarch_hpc.actor import current_rank

    class Trainer(Actor):
        @endpoint
        def step(self):
            loss = current_rank().rank
            breakpoint()
            return loss

    print("result", job.connect().m.spawn_procs().spawn("trainer", Trainer).step.call().get().values())
"""


def piped(user, lines, command, **options):
    done = user.run("sh", "-c", f"printf '%s\\n' {shlex.join(lines)} | {command}", **options)
    return done.stdout + done.stderr


def test_batch_jobs_that_share_a_node_are_debugged_from_the_login_node(lab):
    user, other = lab.up(2), lab.shell("user2")
    script = user.script(PAUSING)
    first = user.start("monarch", "run", "-s", "slurm", "--batch", "--wait", "--mesh", "m:2:cpu=1+mem=1G", script)
    first.expect("To attach: monarch debug slurm:///1 --port 27000 ")
    eventually(lambda: piped(user, ["quit"], "monarch debug --host node1").count("__main__.step") == 2)
    lines = ["list", "attach trainer 1", "list", "loss = 40", "detach", "cast trainer ranks(0:2) loss += 2", "quit"]
    said = piped(user, lines, "monarch debug --host node1")
    assert re.search(r"trainer +0 +hosts=0 +node1 .*\ntrainer +1 +hosts=1 +node2 ", said)
    assert "Attached to debug session for trainer 1 (node2)" in said
    assert f"->\t        {'breakpoint()' if sys.version_info >= (3, 13) else 'return loss'}" in said

    second = user.start("monarch", "run", "-s", "slurm", "--batch", "--wait", "--mesh", "m:2:cpu=1+mem=1G", script)
    second.expect("To attach: monarch debug slurm:///2 ")
    assert "You have 2 debuggers there" in piped(user, [], "monarch debug --host node1", status=1)
    for command, status in (("monarch debug --host node1", 1), ("ncat node1 27000", None)):
        said = piped(other, ["guess", "list", "continue"], command, status=status)
        assert "Wrong token" in said
        assert "trainer" not in said
    assert "no token" in other.refused("debug", "--token", "--host", "node1")
    token = user.monarch("debug", "--token", 1)
    assert token not in first.output + lab("on", "node1", "ps", "-e", "-o", "args=")
    said = piped(user, [token, "cast trainer ranks(hosts=1) p loss", "quit"], "nc node1 27000")
    assert said.startswith("token: ")
    assert "[trainer rank 1] 42\n" in said

    piped(user, ["continue"], "monarch debug --host node1 --port 27000")
    assert "result [2, 42]" in first.finish()
    eventually(lambda: piped(user, ["quit"], "monarch debug").count("__main__.step") == 2)
    piped(user, ["cast trainer ranks(0) loss = 7", "continue"], "monarch debug 2")
    assert "result [7, 1]" in second.finish()
    lab.assert_clean()
