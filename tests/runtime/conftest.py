import ast
import sys
import textwrap

import pytest

START = """
from monarch_hpc.actor import *
from monarch_hpc import config

def start(kind=Probe, **per_host):
    return this_host().spawn_procs(per_host or None).spawn("probe", kind)

def run(probe, function):
    return probe.run.call_one(function).get()
"""


@pytest.fixture
def script(sh):
    """Write a script with no `__main__` guard, and return the command that runs it."""
    return lambda body: (sys.executable, "-u", sh.script(START + textwrap.dedent(body)))


@pytest.fixture
def result(sh, script):
    """Run a script, which must say nothing on stderr, and return the value that it prints last."""

    def run(body, *args, **env):
        done = sh.run(*script(body), *args, **env)
        assert not done.stderr
        return ast.literal_eval(done.stdout.splitlines()[-1])

    return run
