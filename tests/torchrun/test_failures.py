"""A rank fails: the message, the status, the restart, and what is left behind."""

import json
import os
import signal
import socket

import psutil
import pytest
from shell import alive, eventually
from torchrun_here import GLOO, messages, run, start

from monarch_hpc.torchrun import causes
from monarch_hpc.torchrun.messages import RankEvent

HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("fault", "status", "what", "detail"),
    [
        ("raise ValueError('bad\\n  batch')", 1, "raised ValueError: bad.", "Traceback"),
        ("sys.exit(7)", 7, "exited with status 7.", "All its output is in"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL", "All its output is in"),
        ("import ctypes; ctypes.string_at(0)", 139, "was killed by SIGSEGV", 'train.py", line'),
    ],
)
def test_one_message_names_the_rank_and_the_status_is_its_own(sh, fault, status, what, detail):
    body = f"meet()\nif rank == 1:\n    print('step 41')\n    {fault}\ntime.sleep(200)"
    (message,) = messages(run(sh, "--nproc-per-node 3", body, status=status).stderr)
    assert message.startswith(f"rank 1 on {HOST} {what}")
    assert "Its last output:\n  step 41\n" in message
    assert detail in message
    assert "failed" not in message


def test_the_culprit_leads_though_its_peers_fail_first(sh):
    """One run has an attempt for each case, so that torch is imported once."""
    body = """
        if attempt == 3:
            sys.exit(dist.barrier() or 0)
        if rank != 1:
            try:
                dist.barrier()
            finally:
                Path(f"lost-{attempt}-{rank}").touch()
        elif attempt == 0:
            try:
                raise KeyError("the cause")
            finally:
                dist.destroy_process_group()
                time.sleep(200)
        elif attempt == 1:
            dist.destroy_process_group()
            wait_for("lost-1-0", "lost-1-2")
            os._exit(7)
        else:
            os._exit(0)
    """
    done = run(sh, "--nproc-per-node 3 --max-restarts 3 --shutdown-timeout 1", GLOO, "meet()\n", body)
    cleaning, exited, finished = messages(done.stderr)[::2]
    assert cleaning.startswith(f"rank 1 on {HOST} raised KeyError: 'the cause'.")
    assert cleaning.endswith("Ranks 0, 2 failed after that, for lack of a peer.")
    assert exited.startswith(f"rank 1 on {HOST} exited with status 7.")
    assert finished.startswith("rank 1 exited with status 0 while other ranks were still communicating.")


def test_a_culprit_that_hangs_at_its_exit_is_killed(sh):
    body = "threading.Thread(target=time.sleep, args=[200]).start()\nraise OSError('disk')"
    (message,) = messages(run(sh, "--nproc-per-node 2 --shutdown-timeout 0.5", body, status=1).stderr)
    assert " raised OSError: disk.\n" in message
    assert message.count("Traceback") == 1


@pytest.mark.quick
def test_other_failures_are_summed_up():
    def raised(rank, text):
        return RankEvent(rank, rank, "n", 1, "", 1, traceback=f"Traceback (most recent call last):\n  File\n{text}\n")

    chain = "\n\nDuring handling of the above exception, another:\n\nTraceback (most recent call last):\n"
    peer = "RuntimeError: Connection closed by peer"
    events = [raised(0, peer), raised(3, "E: x"), raised(1, "E: x"), raised(2, "E: x"), raised(4, f"F{chain}{peer}")]
    first, *_, lost, alike, other = causes.report(events, []).splitlines()
    assert (first, alike) == ("rank 3 on n raised E: x.", "Ranks 1-2 failed in the same way.")
    assert (lost, other) == ("Rank 0 failed after that, for lack of a peer.", f"Rank 4 failed too: raised {peer}.")


@pytest.mark.parametrize("head", ["", "from torch.distributed.elastic.multiprocessing.errors import record\n@record\n"])
def test_the_error_file_is_written_and_passed_up(sh, head):
    body = f"{head}def main():\n    raise ValueError('bad')\nmain()"
    run(sh, "--log-dir logs", body, status=1, TORCHELASTIC_ERROR_FILE="up.json")
    (path,) = sh.folder.glob("logs/*/attempt_0/0/error.json")
    own = json.loads(path.read_text())["message"]
    assert own["message"] == "ValueError: bad"
    assert "in main" in own["extraInfo"]["py_callstack"]
    assert json.loads((sh.folder / "up.json").read_text())["message"] == own | {"errorCode": 1}


def test_restarts_are_counted_for_the_whole_job_and_keep_a_given_port(sh):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen at port {port}" in run(sh, f"--master-port {port}", "", status=1).stderr
    body = """
        print(attempt, rank, os.environ["MASTER_PORT"])
        meet()
        time.sleep(200) if rank != attempt % 2 else sys.exit(10 + attempt)
    """
    done = run(sh, f"--nnodes 2 --max-restarts 2 --master-port {port}", body, status=12)
    assert sorted(done.stdout.splitlines()) == [f"{attempt} {rank} {port}" for attempt in range(3) for rank in (0, 1)]
    assert messages(done.stderr)[1::2] == [f"starting all ranks again: restart {count} of 2." for count in (1, 2)]


def test_a_rank_may_finish_after_another_nodes_ranks_are_gone(sh):
    body = """
        if rank == 0:
            Path("pid").write_text(str(os.getpid()))
        meet()
        while rank and os.path.exists(f"/proc/{Path('pid').read_text()}"):
            time.sleep(0.02)
        if rank:
            import socket
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
            print("the store is still there")
    """
    assert run(sh, "--nnodes 2", body).stdout == "the store is still there\n"


LEAVE_STRAYS = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for leaves_session, is_orphan in [(False, False), (True, False), (True, True)]:
        if not os.fork():
            if leaves_session:
                os.setsid()
            if is_orphan and os.fork():
                os._exit(0)
            Path(f"pid-{os.getpid()}").touch()
            Path(f"left-{attempt}-{rank}-{leaves_session + is_orphan}").touch()
            time.sleep(200)
    Path(f"pid-{os.getpid()}").touch()
    wait_for(*(f"left-{attempt}-{rank}-{number}" for number in range(3)))
    meet()
"""


def strays(sh):
    return [int(path.name[4:]) for path in sh.folder.glob("pid-*")]


def test_nothing_outlives_its_attempt_though_it_ignores_sigterm(sh):
    look = """
        if attempt:
            print(sum(os.path.exists(f"/proc/{path.name[4:]}") for path in Path().glob("pid-*")), "are left")
            meet()
    """
    end = "time.sleep(200) if (rank, attempt) == (0, 0) else sys.exit(1 - attempt)"
    done = run(sh, "--nproc-per-node 2 --max-restarts 1 --shutdown-timeout 0.2", look, LEAVE_STRAYS, end)
    assert done.stdout == "0 are left\n" * 2
    assert len(strays(sh)) == 16
    assert not any(map(alive, strays(sh)))


@pytest.mark.parametrize("nodes", [1, 2])
def test_nothing_outlives_a_launcher_that_is_killed(sh, nodes):
    job = start(sh, f"--nnodes {nodes}", LEAVE_STRAYS, "print('up'); time.sleep(200)")
    job.expect("up")
    pids = strays(sh) + [child.pid for child in psutil.Process(job.process.pid).children(recursive=True)]
    job.process.kill()
    eventually(lambda: not any(map(alive, pids)))


def test_the_death_of_an_agent_is_a_failure_that_leaves_nothing(sh):
    look = """
        if attempt:
            sys.exit(sum(os.path.exists(f"/proc/{path.name[4:]}") for path in Path().glob("pid-*")))
    """
    job = start(sh, "--max-restarts 1", look, LEAVE_STRAYS, "print(os.getppid(), 'up'); time.sleep(200)")
    job.expect("up")
    os.kill(int(job.output.split(" up")[0].split()[-1]), signal.SIGKILL)
    assert "has lost its agent" in job.finish()
