import psutil
from kit import ask
from tensors.tools import shards


def test_ranks_meet_with_no_port_but_gloos_own(procs, mesh):
    def listeners():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return [one.laddr.ip for process in family for one in process.net_connections() if one.status == "LISTEN"]

    assert ask(procs, listeners) == [[]] * 4
    for dims, expected in (("dp", [2, 4, 2, 4]), ("tp", [1, 1, 5, 5])):
        assert shards(mesh.process_idx().reduce(dims)) == expected
    assert ask(procs, listeners) == [["127.0.0.1"]] * 4  # A store would add one on each group's first rank.
