"""What counts as progress, and what a run does without any."""

import json
import os
import re
import signal

import pytest
from shell import eventually
from torchrun_here import GLOO, messages, run, start

from monarch_hpc.extension.inspection import Thread
from monarch_hpc.torchrun import hangs
from monarch_hpc.torchrun.messages import NodeSample, RankSample


def test_by_default_a_hang_is_reported_and_left_to_run(sh):
    body = """
        os.mkfifo(f"gate{rank}")
        if rank == 2:
            open("gate2").read()  # The odd one.
        else:
            open(f"gate{rank}").read()
        print("moving")
        wait_for("end")
    """
    job = start(sh, "--nnodes 2 --nproc-per-node 2 --hang-report 2", body)
    job.expect("The job is left to run")
    (report,) = messages(job.output)
    assert report.startswith("no rank has made progress for 2 s. Most ranks are at one place, but not rank 2.\n")
    assert re.search(r"(?s)train.py rank 2 \(1 of 4\).*# The odd one.*train.py ranks 0-1, 3 \(3 of 4\)", report)
    for rank in range(4):
        (sh.folder / f"gate{rank}").write_text("")
    job.expect("making progress again")
    sh.touch("end")
    job.finish()


def test_the_hang_timeout_names_the_rank_that_its_peers_wait_for(sh):
    """One run has an attempt for each case, so that torch is imported once."""
    body = """
        import re, torch, torch.distributed as dist

        def spins():
            while True:
                sum(range(100))
                sum(range(100))

        def holds_the_gil():
            re.match("(a+)+b", "a" * 99)

        def sleeps_while_a_thread_chats():
            def chat():
                while not time.sleep(0.002):
                    print("." * 1000)
            threading.Thread(target=chat, daemon=True).start()
            time.sleep(200)

        if (attempt, rank) == (0, 1):
            spins()
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) if attempt == 2 else None
        if attempt == 4:
            dist.recv(torch.ones(1), 1 - rank)
        elif rank == 1:
            [spins, holds_the_gil, sleeps_while_a_thread_chats][attempt - 1]()
        elif attempt == 1:
            dist.recv(torch.ones(1), 1)
        elif attempt == 2:
            model(torch.ones(2)).sum().backward()
        dist.barrier()
    """
    *reports, deadlock = messages(
        run(sh, "--nproc-per-node 2 --max-restarts 4 --hang-timeout 1", body, status=1).stderr
    )[::2]
    opening = "no rank has made progress for 1 s (--hang-timeout)."
    assert deadlock.startswith(f"{opening} Each rank is waiting for another.\n")
    places = [("in spins", "in init_process_group"), ("in spins", "in recv"), ("in holds_the_gil", "in backward")]
    for report, (culprit, peer) in zip(reports, [*places, ("in sleeps_while", "in barrier")], strict=True):
        assert report.startswith(f"{opening} The others are waiting for rank 1.\n")
        assert culprit in report
        assert peer in report


def test_ranks_that_all_sleep_are_restarted(sh):
    done = run(sh, "--nproc-per-node 2 --hang-timeout 0.6 --max-restarts 1", "time.sleep(0 if attempt else 200)")
    report, restart = messages(done.stderr)
    assert "train.py ranks 0-1 (2 of 2)" in report
    assert "restart 1 of 1" in restart


def test_silent_work_is_progress(sh):
    """Each phase lasts twice the limit."""
    body = """
        def keep(work):
            end = time.monotonic() + 2
            while time.monotonic() < end:
                work()

        def load():
            time.sleep(0.02)
            with open("/dev/zero", "rb") as file:
                file.read(1 << 20)

        def save():
            time.sleep(0.02)
            Path("checkpoint").write_bytes(bytes(1 << 18))

        def in_background(work):
            (thread := threading.Thread(target=keep, args=[work])).start()
            thread.join()

        subprocess.run([sys.executable, "-c", "import time\\nend = time.time() + 2\\nwhile time.time() < end: pass"])
        for work in (load, save):
            if rank == 0:
                in_background(work)
            dist.barrier()
    """
    assert run(sh, "--nproc-per-node 2 --hang-timeout 1", GLOO, body).stderr == ""


def test_the_output_of_a_wrappers_child_is_progress(sh):
    sh.write("slow.py", "import time\nfor step in range(20): print(step, flush=True); time.sleep(0.1)")
    sh.monarch("torchrun", "--hang-timeout", "1", "--no-python", "sh", "-c", "python slow.py; exit")


def test_a_frozen_rank_fails_with_no_flag(sh):
    body = "print(rank, os.getpid()); meet(); time.sleep(0 if attempt else 200)"
    job = start(sh, "--nproc-per-node 2 --max-restarts 1", body)
    os.kill(int(eventually(lambda: re.findall(r"(?m)^1 (\d+)$", job.output))[0]), signal.SIGSTOP)
    assert re.match(r"rank 1 on \S+ was frozen by SIGSTOP", messages(job.finish())[0])


def test_monarch_stacks_shows_the_ranks(user):
    job = start(user, "--nnodes 2", "print('up')\nif rank: time.sleep(200)\ntime.sleep(200)")
    job.expect("up\nup\n")

    def places():
        groups = json.loads(user.monarch("stacks", "--json"))["groups"]
        return [(one["mesh"], one["ranks"], [frame["function"] for frame in one["frames"]]) for one in groups]

    eventually(lambda: places() == [("train.py", [rank], ["<module>"]) for rank in (0, 1)])


OWN, BACKWARD = "/home/train.py", "/lib/torch/autograd/graph.py"


def node(*ranks):
    """Each rank is its innermost file, its count of collectives, and whether it computes."""
    samples = [
        RankSample(rank, 1, [Thread("", [(file, 1, "f")])], {"0": count} if count else {}, has_computed=computes)
        for rank, (file, count, computes) in enumerate(ranks)
    ]
    return [NodeSample("n", samples, any(sample.has_computed for sample in samples), False)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "is_progress"),
    [
        pytest.param([(BACKWARD, 0, True)], True, id="a long backward pass"),
        pytest.param([(OWN, 4, True), (OWN, 8, True), (OWN, 4, True)], True, id="the stages of a pipeline compute"),
        pytest.param([(OWN, 5, False), (OWN, 4, True)], False, id="a rank waits for its GPU, and that for a spinner"),
    ],
)
def test_who_waits_is_told_from_stacks_counts_and_work(ranks, is_progress):
    assert hangs.has_progressed(node(*ranks), node(*ranks)) == is_progress


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "finished", "named"),
    [
        ([(OWN, 5, False), (OWN, 4, False), (BACKWARD, 5, False)], [], "rank 1."),
        ([(BACKWARD, 4, False), (OWN, 8, False), (BACKWARD, 4, False)], [], "rank 1."),
        ([(BACKWARD, 0, False)], [1], "rank 1, which exited with status 0."),
    ],
)
def test_the_rank_that_holds_the_others_up_is_named(ranks, finished, named):
    assert hangs.describe(node(*ranks), "train.py", finished)[0] == f" The others are waiting for {named}"
