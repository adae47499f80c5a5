"""Signals to the launcher, on a machine with no SLURM."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from shell import alive, eventually
from torchrun_here import command, script, start

LISTEN = """
    def hear(number, _):
        os.write(1, f"{rank} heard {signal.Signals(number).name}\\n".encode())
        if os.path.exists("obey"):
            sys.exit(0)

    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM"):
        signal.signal(signal.Signals[f"SIG{name}"], hear)
    meet()
    print("up")
    wait_for("end")
"""


def listening(sh, flags=""):
    job = start(sh, f"--nproc-per-node 2 --max-restarts 1 {flags}", LISTEN)
    job.expect("up\nup\n")
    return job


def heard(job):
    return sorted(line for line in job.output.splitlines() if line != "up")


@pytest.mark.parametrize(
    ("name", "flags"),
    [("SIGTERM", ""), ("SIGINT", ""), ("SIGHUP", ""), ("SIGQUIT", ""), ("SIGALRM", "--signals-to-handle SIGALRM")],
)
def test_a_signal_to_the_launchers_group_reaches_each_rank_once_and_ends_the_run(sh, name, flags):
    sh.touch("obey")
    job = listening(sh, flags)
    os.killpg(job.process.pid, number := signal.Signals[name])
    job.finish(128 + number)
    assert heard(job) == [f"0 heard {name}", f"1 heard {name}"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGQUIT])
def test_a_run_in_a_shells_background_still_ends_on_a_signal(sh, number):
    words = command("", script(sh, "print('up', signal.getsignal(signal.SIGHUP).name)\ntime.sleep(1000)"))
    job = sh.start("sh", "-c", 'trap "" HUP INT QUIT; ulimit -c 0; exec "$@"', "-", *words)
    job.expect("up SIG_DFL")
    job.process.send_signal(number)
    job.finish(128 + number)


def test_ranks_that_go_on_are_killed_after_the_shutdown_timeout(sh):
    job = listening(sh, "--shutdown-timeout 0.5")
    job.process.terminate()
    job.finish(128 + signal.SIGKILL)


def test_a_second_ctrl_c_kills_at_once(sh):
    job = listening(sh, "--shutdown-timeout 1000")
    job.process.send_signal(signal.SIGINT)
    job.expect("heard SIGINT")
    job.process.send_signal(signal.SIGINT)
    job.finish(128 + signal.SIGKILL)


def test_user_signals_reach_the_ranks_and_with_nohup_a_hangup_does_not(sh):
    words = command("--shutdown-timeout 0 --nnodes 2", script(sh, LISTEN))
    job = sh.start("sh", "-c", 'trap "" HUP; exec "$@"', "-", *words)
    job.expect("up\nup\n")
    os.killpg(job.process.pid, signal.SIGHUP)
    for count, number in enumerate([signal.SIGUSR1, signal.SIGUSR2], 1):
        os.killpg(job.process.pid, number)
        eventually(lambda count=count: len(heard(job)) == 2 * count)
    sh.touch("end")
    job.finish()
    assert heard(job) == [f"{rank} heard SIGUSR{number}" for rank in (0, 1) for number in (1, 2)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_signal_during_the_start_leaves_nothing(sh, nodes, number):
    job = start(sh, f"--nnodes {nodes}", "time.sleep(200)")
    children = eventually(lambda: psutil.Process(job.process.pid).children(recursive=True))
    job.process.send_signal(number)
    assert job.process.wait(60) in (128 + number, -number)
    assert not job.output or "train.py" in job.output
    eventually(lambda: not any(alive(child.pid) for child in children))


@pytest.mark.parametrize(("number", "nodes"), [(signal.SIGTERM, 1), (signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_signal_that_comes_during_a_finalizer_is_not_lost(sh, number, nodes):
    launcher = f"""
        import signal, sys, weakref
        from monarch_hpc import cli
        from monarch_hpc.torchrun import supervisor

        def supervise(*args, usual=supervisor.supervise):
            weakref.finalize(set(), signal.raise_signal, {number:d})
            return usual(*args)

        supervisor.supervise = supervise
        sys.exit(cli.main())
    """
    words = command(f"--nnodes {nodes}", script(sh, "time.sleep(200)"))[1:]
    assert "ignored" not in sh.run("python", sh.write("launcher.py", launcher), *words, status=128 + number).stderr


def test_a_signal_between_attempts_prevents_the_restart(sh):
    body = """
        print("attempt", attempt)
        signal.signal(signal.SIGTERM, lambda *_: print("stopping"))
        meet()
        sys.exit(7) if rank else wait_for("end")
    """
    job = start(sh, "--nproc-per-node 2 --max-restarts 1", body)
    job.expect("stopping")
    job.process.terminate()
    eventually(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{job.process.pid}/status").read_text())
    sh.touch("end")
    assert "attempt 1" not in job.finish(7)
    assert "exited with status 7" in job.output


def test_the_ranks_go_on_while_the_launcher_is_suspended(sh):
    body = "print('up'); wait_for('go'); print('meanwhile'); Path('done').touch()"
    job = start(sh, "", body)
    job.expect("up")
    os.killpg(job.process.pid, signal.SIGSTOP)
    sh.touch("go")
    eventually((sh.folder / "done").exists)
    os.killpg(job.process.pid, signal.SIGCONT)
    assert job.finish() == "up\nmeanwhile\n"
