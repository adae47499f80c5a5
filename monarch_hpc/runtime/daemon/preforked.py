"""The first fork server of a controller's daemon: a fork of that daemon, which has imported most of what it needs.

It waits for its daemon's folder and the environment of its procs, and is then like a server started for them.
"""

from __future__ import annotations

import gc
import math
import os
import shutil
import signal
import socket
import subprocess
import time

from monarch_hpc.runtime.base import inheritance, system
from monarch_hpc.runtime.daemon import forkserver, preloading
from monarch_hpc.runtime.protocol import wire

# Python and the loader have read all other variables by now, or may have.
_LATE_VARIABLES = ("OMP_NUM_THREADS", "MONARCH_")


class PreforkedServer:
    """Make it before any thread or ZeroMQ context. Both processes return, and `pid` is 0 in the new one."""

    def __init__(self) -> None:
        self.channel, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.errors = open(system.memory_file("errors"), "rb")  # noqa: SIM115
        self.returncode: int | None = None
        self.pid = os.fork()
        (self._theirs if self.pid else self.channel).close()

    def serve(self) -> None:
        """Be the server. Only its procs return."""
        gc.disable()
        os.setsid()
        system.set_name("monarch-forks")
        with open(os.devnull) as nothing, self.errors as errors:
            for source, target in ((nothing, 0), (errors, 1), (errors, 2)):
                os.dup2(source.fileno(), target)
        preloading.import_ours()
        folder = self._theirs.recv(1 << 16)
        if not (changes := self._theirs.recv(1 << 16)):
            shutil.rmtree(folder, ignore_errors=True)  # The daemon has died.
            os._exit(0)
        inheritance.change_environment(wire.decode_as(changes))
        os.environ[forkserver.CHANNEL_VARIABLE] = str(self._theirs.detach())
        forkserver.main()

    def adopt(self, env: dict[str, str]) -> bool:
        """Give the server this environment, if it is not too late for that."""
        changes = inheritance.differences(os.environ, env)
        early = [name for name in inheritance.without_task(changes) if not name.startswith(_LATE_VARIABLES)]
        if self.poll() is not None or early:
            return False
        self.channel.send(wire.encode(inheritance.encoded(changes)))
        return True

    # As in `subprocess.Popen`.

    def poll(self) -> int | None:
        if self.returncode is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("the fork server", timeout or 0)
            time.sleep(0.002)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
