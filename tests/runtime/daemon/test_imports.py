"""A daemon runs on every host and must start quickly, and it unpickles nothing."""

import subprocess
import sys

import pytest

from monarch_hpc.runtime.base import keys

pytestmark = pytest.mark.quick

SERVE = """
import sys
from monarch_hpc.runtime.daemon.daemon import Daemon

assert Daemon(["tcp://127.0.0.1:0"], sys.argv[1], idle_timeout=0.1).serve() == "idle"
print(*sys.modules)
"""


def test_a_daemon_imports_neither_torch_nor_torchx_nor_a_pickler(tmp_path):
    keys.make_key(tmp_path / "key")
    modules = set(subprocess.check_output([sys.executable, "-c", SERVE, tmp_path / "key"], text=True).split())
    assert "zmq" in modules
    assert not modules & {"torch", "torchx", "cloudpickle", "monarch_hpc.actor", "monarch_hpc.runtime.pickling"}
