"""What ranks get, and what they leave in files, beside real torchrun."""

import json
import re
import socket

import pytest
from torchrun_here import command, script

DESCRIBE = """
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    facts = {
        "argv": sys.argv, "cwd": os.getcwd(), "path": sys.path, "python": sys.executable, "flags": str(sys.flags),
        "main": [__name__, __file__], "is unbuffered": sys.stdout.write_through,
        "stdin": os.readlink("/proc/self/fd/0"), "leads": [os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid()],
        "limits": open("/proc/self/limits").read(), "threads": threading.active_count(),
        **{name: status[name] for name in ("Umask", "SigBlk", "SigIgn", "Cpus_allowed")},
    }
    Path(f"{rank}.json").write_text(json.dumps({**os.environ, **facts}))
"""
WORDS = ["--lr", "${local_rank}", "$$HOME", "$other", "--", "a b"]

# Each run has its own place and name. We also choose the network, where torchrun leaves that to the host's name.
DIFFERENT = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RUN_ID"}
ADDED = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}
# Ranks on other hosts inherit from a daemon.
ADDED_BY_A_SERVER = {"MONARCH_CPUS", "MONARCH_PROC", "MONARCH_SERVER", "MONARCH_STARTED_WITH"}


def described(sh, count):
    paths = [sh.folder / f"{rank}.json" for rank in range(count)]
    found = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return found


def assert_alike(ours, theirs, added):
    for own, other in zip(ours, theirs, strict=True):
        assert (own.keys() - other.keys(), other.keys() - own.keys()) == (added, set())
        same = other.keys() - DIFFERENT
        assert {name: own[name] for name in same} == {name: other[name] for name in same}
    assert len({(own["MASTER_ADDR"], own["MASTER_PORT"], own["TORCHELASTIC_RUN_ID"]) for own in ours}) == 1


def test_ranks_of_one_node_get_what_torchrun_gives(sh):
    sh.write("input.txt", "")
    flags = ["--nproc_per_node=2", "--max-restarts=2", "--role=trainer", "--virtual-local-rank"]
    words = [*flags, script(sh, "import csv\n", DESCRIBE), *WORDS]

    def under(*launcher):
        sh.run("sh", "-c", '"$@" < input.txt', "-", *launcher, *words, CUDA_VISIBLE_DEVICES="5,3", PYTHONPATH="lib")
        return described(sh, 2)

    theirs = under("torchrun")
    assert theirs[1]["argv"][2:4] == ["1", "$HOME"]
    assert_alike(under("monarch", "torchrun"), theirs, ADDED)
    assert_alike(under("monarch", "torchrun", "--no-preload"), theirs, ADDED)


def test_ranks_of_two_nodes_get_what_torchrun_gives(sh):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["--nnodes=2", "--nproc-per-node=2", script(sh, DESCRIBE), *WORDS]
    for node in [sh.start("torchrun", f"--master-port={port}", f"--node-rank={node}", *words) for node in (0, 1)]:
        node.finish()
    theirs = described(sh, 4)
    sh.monarch("torchrun", *words)
    assert_alike(described(sh, 4), theirs, ADDED | ADDED_BY_A_SERVER)


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("-t 0:3,1:1,2:3 -r 1:2 --local-ranks-filter 0,1,3 --duplicate-stdout-filters loss", {}),
        ("-t 2 --duplicate-stderr-filters none", {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank} "}),
    ],
)
def test_redirects_tees_and_filters_do_as_with_torchrun(sh, flags, env):
    name = script(sh, 'os.write(1, b"loss %d\\nout %d\\n" % (rank, rank)); os.write(2, b"err %d\\n" % rank)')

    def under(*launcher):
        done = sh.run(*launcher, *flags.split(), "--nproc-per-node=4", name, OMP_NUM_THREADS=1, **env)
        (folder,) = (sh.folder / launcher[-1].partition("=")[2]).iterdir()
        assert re.fullmatch(r"run_\w{8}", folder.name)
        files = {
            str(path.relative_to(folder)): path.is_dir() or sorted(path.read_text().splitlines())
            for path in folder.rglob("*")
        }
        return sorted(done.stdout.splitlines()), sorted(done.stderr.splitlines()), files

    theirs = under("torchrun", "--rdzv-id=run", "--master-port=0", "--log-dir=theirs")
    assert under(*command("--rdzv-id=run --log-dir=ours")) == theirs
