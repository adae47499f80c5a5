"""Which changes of the environment need a new fork server."""

import os
import sys
from unittest import mock

import pytest
from kit import ask, procs

pytestmark = pytest.mark.leak_check


def parent_and(name, **variables):
    with mock.patch.dict(os.environ, variables):
        return ask(procs(), lambda: (os.getppid(), os.environ.get(name)))[0]


@pytest.mark.quick
def test_a_variable_that_no_import_reads_costs_no_server():
    parent, _ = parent_and("CASE", CASE="1", ONLY_FIRST="1")
    assert [parent_and("CASE", CASE=text) for text in ("2", "\udcff")] == [(parent, "2"), (parent, "\udcff")]
    assert parent_and("CASE") == parent_and("ONLY_FIRST") == (parent, None)


@pytest.mark.quick
def test_python_reads_its_own_variables_anew():
    procs().get()
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):
        assert ask(procs(), lambda: sys.flags.hash_randomization) == [0]


def test_torch_is_imported_once_unless_it_reads_what_has_changed(sh):
    script = sh.script("""
        import torch
        from monarch_hpc.actor import this_host

        def look():
            return os.getppid(), torch.fx.passes.splitter_base.TRACKER_MODE, torch.get_num_threads()

        seen = []
        for change in sys.argv[1:]:
            os.environ.update([change.split("=")])
            seen += ask(this_host(), look)
        parents = [parent for parent, *_ in seen]
        print(*map(parents.index, parents), seen[0][1], *seen[-1][1:])
    """)
    unread = ["PYTEST_CURRENT_TEST=a", "PYTEST_CURRENT_TEST=b", "TORCHSTORE_X=1"]
    read = ["FX_NET_ACC_SPLITTER_TRACKER_MODE=2", "OMP_NUM_THREADS=1"]  # By Python code, and by native code.
    assert sh.run(sys.executable, script, *unread, *read).stdout == "0 0 0 3 4 0 2 1\n"
