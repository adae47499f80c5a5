"""A failure stays with its task."""

import ctypes
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from pools import die, note, notes, script
from shell import alive, eventually

from monarch_hpc import config
from monarch_hpc.pool import RunAgain, TaskCrashed

pytestmark = pytest.mark.leak_check


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


def test_an_exception_comes_back_as_itself_with_its_traceback(pool):
    def work(n):
        raise Odd(n, "more")

    error = pool.submit(work, 7).exception()
    assert (type(error), str(error)) == (Odd, "7 and more")
    assert f"work(7) raised this on {socket.gethostname()}" in str(error.__cause__)
    assert 'raise Odd(n, "more")' in str(error.__cause__)
    assert "monarch_hpc" not in str(error.__cause__)


def test_what_cannot_be_pickled_or_loaded_fails_its_task_alone(pool):
    futures = [
        pool.submit(id, {"key": threading.Lock()}),
        pool.submit(threading.Lock),
        pool.submit(id, Unloadable()),
        pool.submit(Unloadable),
    ]
    assert [type(future.exception()) for future in futures] == [TypeError] * 2 + [ZeroDivisionError] * 2
    assert "The argument 1['key'] cannot be pickled" in str(futures[0].exception())
    assert "The result cannot be pickled" in str(futures[1].exception())
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("end", "cause"),
    [(lambda: ctypes.string_at(0), "SIGSEGV"), (lambda: os._exit(3), "status 3"), (die, "SIGKILL")],
)
def test_a_crash_amid_tiny_tasks_fails_one_and_repeats_none(pool, tmp_path, end, cause):
    def work(n):
        note(tmp_path / "ran", n)
        if n in (1500, 2500):
            print("my last words")
            end()
        return n

    futures = [pool.submit(work, n) for n in range(3000)]
    assert [n for n, future in enumerate(futures) if future.exception() or future.result() != n] == [1500, 2500]
    assert isinstance(error := futures[1500].exception(), TaskCrashed)
    assert all(word in str(error) for word in ("work(1500)", socket.gethostname(), cause, "my last words"))
    assert sorted(int(n) for (n,) in notes(tmp_path / "ran")) == list(range(3000))


def test_an_argument_that_is_too_large_to_send_fails_its_task_alone(pool):
    assert sum(pool.map(abs, range(5000))) == sum(range(5000))
    large = [pool.submit(len, data) for data in [bytes(5 << 20)] * 2]
    assert [future.result() for future in large] == [5 << 20] * 2
    with config.configured(codec_max_frame_length=1 << 20):
        assert "codec_max_frame_length" in str(pool.submit(len, bytes(6 << 20)).exception())
    assert pool.submit(abs, -1).result() == 1


def test_sys_exit_in_a_task_does_not_end_the_script(pool):
    with pytest.raises(TaskCrashed, match=r"called sys.exit\(0\)"):
        pool.submit(sys.exit, 0).result()


def test_a_worker_that_dies_while_idle_costs_no_task(pool):
    os.kill(pid := pool.submit(os.getpid).result(), signal.SIGKILL)
    eventually(lambda: not alive(pid))
    assert pool.submit(os.getpid).result() != pid


def test_the_time_limit_counts_from_a_tasks_start_and_ends_its_children(pool, tmp_path):
    def work(n):
        if n == 300:
            note(tmp_path / "child", subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)
            sum(itertools.repeat(1))
        time.sleep(0.01 * (n > 100))

    futures = [pool.options(time=2, cpus=2).submit(work, n) for n in range(400)]
    assert [n for n, future in enumerate(futures) if future.exception()] == [300]
    assert "killed at its time limit of 2 s" in str(futures[300].exception())
    eventually(lambda: not alive(int(notes(tmp_path / "child")[0][0])))


def test_a_task_whose_children_pass_its_memory_limit_dies_alone(pool):
    def work(megabytes, seconds):
        subprocess.run([sys.executable, "-c", f"import time; held = b'x' * ({megabytes} << 20); time.sleep({seconds})"])

    pool.submit(lambda: setattr(os, "left_behind", b"x" * (250 << 20))).result()
    hog, modest = (pool.options(mem="200M").submit(work, *args) for args in [(300, 1000), (50, 0.3)])
    assert "over its memory limit of 200 MiB" in str(hog.exception())
    assert modest.exception() is None


def test_retries_are_bounded_and_each_error_is_kept(pool, tmp_path):
    def work(name, ends):
        note(tmp_path / name, "ran")
        return ends[len(notes(tmp_path / name)) - 1]()

    def save():
        raise RunAgain

    lucky = pool.options(retries=2).submit(work, "lucky", [die, lambda: 1 / 0, save, int])
    killer = pool.options(retries=2).submit(work, "killer", [die] * 9)
    assert (lucky.result(), list(map(type, lucky.attempts))) == (0, [TaskCrashed, ZeroDivisionError, RunAgain])
    assert killer.exception() is killer.attempts[-1]
    assert len(killer.attempts) == len(notes(tmp_path / "killer")) == 3


def test_a_host_whose_agent_dies_gets_a_new_one(pool, tmp_path):
    def work():
        note(tmp_path / "ran", "ran")
        if len(notes(tmp_path / "ran")) == 1:
            import psutil

            others = psutil.Process().parent().parent().children(recursive=True)  # It may have another fork server.
            (agent,) = [one for one in others if one.name().startswith("pool-agent")]
            agent.kill()
            time.sleep(1000)
        return "done"

    assert pool.submit(work).result() == "done"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("opening", ["with Pool() as pool:", "for pool in [Pool()]:"])
def test_no_task_or_child_outlives_its_script(sh, number, opening):
    body = f"""
    def work(_):
        note("pids", os.getpid(), os.posix_spawn("/bin/sleep", ["sleep", "1000"], os.environ))
        time.sleep(1000)

    {opening}
        list(pool.options(cpus=0.5).map(work, range(100)))
    """
    run = sh.start(sys.executable, script(sh, body))
    eventually(lambda: len(notes(sh.folder / "pids")) >= 2)
    run.process.send_signal(number)
    assert run.process.wait(100) in (128 + number, -number)
    eventually(lambda: not any(alive(int(pid)) for pids in notes(sh.folder / "pids") for pid in pids))


def test_the_death_of_the_scripts_own_daemon_is_an_error_and_no_hang(sh):
    body = """
    import psutil
    with Pool() as pool:
        pool.submit(int).result()
        future = pool.submit(time.sleep, 1000)
        psutil.Process().children()[0].kill()
        print(future.exception())
    """
    assert "daemon has died" in sh.run(sys.executable, script(sh, body)).stdout


def test_tasks_of_a_lost_host_run_elsewhere_and_a_broken_host_is_left(sh):
    body = """
    import psutil
    def host():
        return psutil.Process().parent().ppid()

    def doomed(n):
        note("ran", n, host())
        if n == 5 and not os.path.exists("dead"):
            note("dead", host())
            os.kill(host(), signal.SIGKILL)
            time.sleep(1000)
        time.sleep(0.02)
        return n

    def picky(n, broken):
        if host() == broken:
            raise OSError("no such mount")
        time.sleep(0.02)

    import monarch_hpc
    monarch_hpc.configure(host_timeout="3s")
    with Pool() as pool:
        assert list(pool.map(doomed, range(40))) == list(range(40))
        assert pool.status().hosts == 2
        broken, failed = pool.submit(host).result(), 0
        while pool.status().hosts == 2:
            futures = [pool.submit(picky, n, broken) for n in range(100)]
            failed += sum(bool(future.exception()) for future in futures)
        print(failed)
    """
    done = sh.run("monarch", "run", "--mesh", "hosts:3", script(sh, body))
    assert int(done.stdout) < 20
    assert done.stderr.count("the pool goes on without") == 2
    assert "succeed elsewhere. The last said: no such mount" in done.stderr
