"""The ranks' output on the console and in the logs."""

import contextlib
import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest
from shell import eventually
from torchrun_here import command, messages, run, script, start


@contextlib.contextmanager
def launched(sh, flags, body, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **streams}
    env = sh.env | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command(flags, script(sh, body)), cwd=sh.folder, env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_lines_are_whole_and_in_each_ranks_order(sh):
    body = """
        meet()
        for number in range(2000):
            print(rank, number, "x" * (1_000_000 if number == 1000 else 50), file=[sys.stdout, sys.stderr][number % 2])
        os.write(1, b"%d \\xff\\x00 with no end" % rank)
    """
    with launched(sh, "--nnodes 2 --nproc-per-node 2", body, stderr=subprocess.STDOUT) as process:
        lines = process.stdout.read().split(b"\n")
        assert process.wait() == 0
    assert len(lines) == 4 * 2001
    for rank in range(4):
        expected = [b"%d %d %s" % (rank, n, b"x" * (1_000_000 if n == 1000 else 50)) for n in range(2000)]
        expected.append(b"%d \xff\x00 with no end" % rank)
        assert [line for line in lines if line.startswith(b"%d " % rank)] == expected


def test_progress_bars_show_at_once_share_a_line_and_are_logged_as_they_end(user):
    body = """
        for percent in (10, 20):
            sys.stderr.write(f"\\r{rank} at {percent}%")
        wait_for("seen")
        if rank == 0:
            print("\\n0 is done")
    """
    job = start(user, "--nproc-per-node 2", body)
    job.expect("0 at 20%")
    job.expect("1 at 20%")
    assert b"\n" not in next(user.folder.glob("output-*")).read_bytes()
    user.touch("seen")
    job.finish()
    assert user.monarch("logs", "--rank", "1").split() == ["[attempt0", "1]", "1", "at", "20%"]


def test_a_rank_has_the_terminal_for_input_and_a_breakpoint_is_no_hang(sh):
    body = """
        print(sys.stdout.isatty(), os.get_terminal_size().columns)
        breakpoint()
        print("hello", input("name? "))
    """
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 77, 0, 0))
    sh.env.pop("PYTHONBREAKPOINT", None)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with open(keyboard, "r+b", buffering=0) as keys, launched(sh, "--hang-report 1", body, **streams) as process:
        os.close(terminal)

        def until(text):
            seen = b""
            while text not in seen:
                seen += keys.read(1)
            return seen

        assert until(b"(Pdb) ").startswith(b"True 77\r\n")
        keys.write(b"!time.sleep(2)\ncontinue\n")
        assert b"monarch" not in until(b"name? ")
        keys.write(b"Ada\n")
        until(b"hello Ada\r\n")
        assert process.wait() == 0


def test_ranks_read_a_piped_input(sh):
    assert sh.type_in("a\nb\n", *command("", script(sh, "print(sys.stdin.read().split())"))) == "['a', 'b']\n"


def test_closed_streams_are_like_dev_null(sh):
    name = script(sh, "print('x' * 100_000); Path('read').write_text(repr(sys.stdin.read()))")
    sh.run("sh", "-c", f"monarch torchrun --nproc-per-node 2 {name} <&- >&- 2>&-")
    assert (sh.folder / "read").read_text() == "''"


def test_a_reader_that_leaves_ends_the_run(sh):
    with launched(sh, "--shutdown-timeout 1000 --max-restarts 1", "while True: print('y')") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait(60) == 128 + signal.SIGPIPE


FLOOD = """
    os.set_blocking(1, False)
    import select
    lines = 0
    while select.select([], [1], [], 1)[1] and lines < 100_000:
        lines += os.write(1, b"x" * 999 + b"\\n") // 1000
    Path("draft").write_text(str(lines))
    os.rename("draft", "held up")
    os.set_blocking(1, True)
    print("y" * 100_000)
"""


def test_a_slow_reader_holds_the_ranks_up_loses_nothing_and_is_no_hang(sh):
    with launched(sh, "--hang-timeout 0.6", FLOOD) as process:
        eventually((sh.folder / "held up").exists)
        lines = int((sh.folder / "held up").read_text())
        assert lines < 10_000
        assert len(process.stdout.read()) == lines * 1000 + 100_001
        assert process.wait() == 0


def test_a_signal_ends_a_run_whose_reader_is_stuck(sh):
    with launched(sh, "", FLOOD) as process:
        eventually((sh.folder / "held up").exists)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def test_each_rank_has_a_log_for_each_attempt_even_if_the_console_shows_none(user):
    body = "print('step', rank, attempt); meet(); sys.exit(attempt == 0)"
    assert run(user, "--nproc-per-node 2 --max-restarts 1 -r 0:3 --local-ranks-filter 0", body).stdout == ""
    expected = [f"[attempt{attempt} {rank}] step {rank} {attempt}" for attempt in (0, 1) for rank in (0, 1)]
    assert user.monarch("logs").splitlines() == expected
    assert user.monarch("logs", "--mesh", "attempt1", "--rank", "0") == expected[2]


def test_a_log_folder_that_cannot_be_written_is_refused_and_one_that_goes_bad_is_not_fatal(sh):
    (message,) = messages(run(sh, "--log-dir train.py/logs", "", status=1).stderr)
    assert "Give another --log-dir" in message
    body = """
        print("attempt", attempt)
        if not attempt:
            (Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2] / "attempt_1").touch()
            sys.exit(1)
    """
    done = run(sh, "--log-dir logs --tee 1 --max-restarts 1", body)
    assert done.stdout == "[default0]:attempt 0\n[default0]:attempt 1\n"
    assert "The run goes on without that file." in done.stderr


def test_with_a_store_that_cannot_be_written_redirects_go_to_a_temporary_folder(sh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    read_only = 'mount -t tmpfs -o ro,mode=700 none "$MONARCH_HOME" && exec "$@"'
    sh.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", read_only, "-"]
    if sh.run("sh", "-c", ":", status=None).returncode:
        pytest.skip("needs a mount namespace")
    done = run(sh, "-r 1", "print('kept')", TMPDIR=folder)
    assert "output is not kept" in done.stderr
    assert [path.read_text() for path in folder.glob("*/attempt_0/0/stdout.log")] == ["kept\n"]
