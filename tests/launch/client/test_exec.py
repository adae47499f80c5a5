"""The standard input of `monarch exec`."""

import hashlib
import os
import pty
import random
import signal
import subprocess

import pytest
from shell import alive, eventually


@pytest.fixture
def execute(user):
    """Run a command on three hosts in two meshes, and return each one's output."""
    user.monarch("info", "--wait", user.monarch("create", "-s", "local_cwd", "--mesh", "a:2,b:1"))

    def run(*command, around=(), **options):
        words = [*around, "monarch", "exec", "--", *command]
        done = subprocess.run(words, cwd=user.folder, env=user.env, capture_output=True, timeout=100, **options)
        assert (done.returncode, done.stderr) == (0, b"")
        title, _, output = done.stdout.decode().partition("\n")
        assert "(x3)" in title
        return output

    return run


@pytest.mark.quick
def test_every_host_reads_all_of_a_large_binary_input(execute):
    data = random.Random(0).randbytes(5_000_000)
    digest = "import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest())"
    assert execute("python", "-c", digest, input=data) == hashlib.sha256(data).hexdigest() + "\n"


def test_an_input_with_no_end_holds_up_no_command(execute):
    with open("/dev/zero") as endless:
        assert execute("python", "-c", "print(len(open(0).read(3_000_000)))", stdin=endless) == "3000000\n"
        left_behind = "exec 3<&0; /bin/sleep 200 <&3 >/dev/null 2>&1 & echo done"
        assert execute("sh", "-c", left_behind, stdin=endless) == "done\n"
    silent, never_closed = os.pipe()
    with open(silent) as stdin, open(never_closed, "w"):
        assert execute("echo", "done", stdin=stdin) == "done\n"
    assert execute("sh", "-c", "cat; echo done", around=["sh", "-c", '"$@" <&-', "-"]) == "done\n"


def test_a_terminal_is_read_only_in_the_foreground(execute):
    keyboard, terminal = pty.openpty()
    session = ["/usr/bin/setsid", "--ctty", "--wait"]
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as tty:
        assert execute("echo", "done", around=session, stdin=tty) == "done\n"
        keys.write(b"typed\n\x04")
        background = [
            *session,
            "python",
            "-c",
            "import os, subprocess as s, sys; s.run(sys.argv[1:], preexec_fn=os.setpgrp)",
        ]
        assert execute("sh", "-c", "cat; echo done", around=background, stdin=tty) == "done\n"
        assert execute("cat", around=session, stdin=tty) == "typed\n"


def test_ctrl_c_ends_the_commands(user, execute):
    running = user.start("monarch", "exec", "--", "sh", "-c", ": >pid-$$; exec /bin/sleep 600")
    eventually(lambda: len(list(user.folder.glob("pid-*"))) == 3)
    running.process.send_signal(signal.SIGINT)
    assert running.finish(130) == ""
    eventually(lambda: not any(alive(int(path.name[4:])) for path in user.folder.glob("pid-*")))
