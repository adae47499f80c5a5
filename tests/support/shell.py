"""A user at a shell, for tests that type commands."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

REPO = Path(__file__).resolve().parents[2]
EXAMPLES = REPO / "examples"

# The start of most test scripts.
PRELUDE = """
import json, os, socket, sys, time
from pathlib import Path
from monarch_hpc import job
from monarch_hpc.actor import Actor, SupervisionError, endpoint

class Probe(Actor):
    @endpoint
    def run(self, function):
        return function()

def ask(hosts, function, **per_host):
    return hosts.spawn_procs(per_host=per_host or None).spawn("probe", Probe).run.call(function).get().values()

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
"""


def eventually(condition, seconds=90):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"still false after {seconds} s: {condition}")
        time.sleep(0.1)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Background:
    """A command that runs on, with its two outputs in one file."""

    def __init__(self, command, output, **options):
        self._output = output
        with output.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def expect(self, text, seconds=120):
        eventually(lambda: text in self.output or self.process.poll() is not None, seconds)
        assert text in self.output

    def finish(self, status=0, seconds=200):
        assert self.process.wait(seconds) == status, self.output
        return self.output


class Shell:
    def __init__(self, folder, prefix=(), env=()):
        self.folder, self.prefix, self._started = folder, list(prefix), []
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MONARCH_", "SLURM"))}
        self.env = {**inherited, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **dict(env)}

    def keep_only(self, tools, *programs):
        """Leave only this Python's commands and these programs on the path, and so no SLURM. `tools` gets the links."""
        tools.mkdir(exist_ok=True)
        for name in programs:
            (tools / name).symlink_to(shutil.which(name))
        self.env["PATH"] = f"{Path(sys.executable).parent}:{tools}"

    def _command(self, words, env):
        return [*self.prefix, "env", *(f"{key}={value}" for key, value in env.items()), *map(str, words)]

    def run(self, *words, status=0, **env):
        done = subprocess.run(
            self._command(words, env),
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    def start(self, *words, **env):
        output = self.folder / f"output-{os.urandom(4).hex()}"
        self._started.append(Background(self._command(words, env), output, cwd=self.folder, env=self.env))
        return self._started[-1]

    def monarch(self, *words, **options):
        return self.run("monarch", *words, **options).stdout.strip()

    def json(self, *words, **options):
        return json.loads(self.monarch(*words, **options))

    def refused(self, *words, **env):
        """Return the one message with which `monarch` turns the command down."""
        done = self.run(Path(sys.executable).with_name("monarch"), *words, status=None, **env)
        assert done.returncode in (1, 2)
        assert not done.stdout
        assert done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    def type_in(self, text, *words, status=0, **env):
        """Run a command with this on its input, and return all that it prints."""
        done = subprocess.run(
            self._command(words, env),
            cwd=self.folder,
            env=self.env,
            input=text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=100,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def json_of(self, *words, **env):
        return json.loads(self.run(*words, **env).stdout)

    def touch(self, name):
        (self.folder / name).touch()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755)
        return path

    def script(self, body, name="script.py"):
        self.write(name, PRELUDE + textwrap.dedent(body))
        return name

    def close(self):
        for command in self._started:
            command.process.kill()
            command.process.wait()
