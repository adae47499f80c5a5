"""The parent of a daemon's procs. It imports once and forks for each, reports how they end, and ends what they leave.

It must only ever import: a child of a process that has run a parallel torch op, CUDA, MPI or ZeroMQ hangs.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import sys
import time
from typing import NoReturn

from monarch_hpc.runtime.base import inheritance, system
from monarch_hpc.runtime.base.system import PROC_VARIABLE
from monarch_hpc.runtime.daemon import libraries, preloading
from monarch_hpc.runtime.protocol import wire

CHANNEL_VARIABLE = "MONARCH_FORK_CHANNEL"
SHIELD_VARIABLE = "MONARCH_FORK_SHIELD"
_SWEEP_AFTER, _GRACE = 0.1, 1.0


class _ForkServer:
    def __init__(self) -> None:
        self._channel = socket.socket(fileno=int(os.environ.pop(CHANNEL_VARIABLE)))
        self._procs: dict[int, str] = {}
        self._warned: dict[int, float] = {}
        self._sweep_at: float | None = None
        self._folder = ""
        self._daemon = os.getppid()
        self._wakeup_fd, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._late_import = preloading.LateImport()
        self._wanted: set[str] = set()
        self._tried: set[str] = set()
        for signum in preloading.LATE_MODULES.values():
            signal.signal(signum, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        system.adopt_orphans()

    def serve(self) -> wire.Launch:
        """Return only in a new proc."""
        poll = select.poll()
        poll.register(self._wakeup_fd, select.POLLIN)
        while True:
            is_importing = self._late_import.is_alive()
            poll.register(self._channel, 0 if is_importing else select.POLLIN)
            try:
                if self._late_import.read:
                    self._report_read(self._late_import.read)
                    self._late_import.read = None
                if not is_importing and (untried := self._wanted - self._tried):
                    self._tried |= untried
                    self._late_import = preloading.LateImport(*sorted(untried))
                    self._late_import.start()
                    continue
                ready = dict(poll.poll(_SWEEP_AFTER * 1000 if self._sweep_at or is_importing else None))
                if self._channel.fileno() in ready:
                    if is_importing:  # Only a hang-up gets through.
                        raise EOFError
                    if launch := self._fork():
                        return launch
                if self._wakeup_fd in ready:
                    signums = os.read(self._wakeup_fd, 4096)
                    self._wanted |= {module for module, signum in preloading.LATE_MODULES.items() if signum in signums}
                    self._reap()
            except (ConnectionError, EOFError):
                self._exit()
            if self._sweep_at is not None and time.monotonic() >= self._sweep_at:
                self._sweep_at = time.monotonic() + _SWEEP_AFTER if self._end_strays() else None

    def _report_read(self, names: set[str]) -> None:
        self._channel.send(wire.encode(wire.VariablesRead(list(map(os.fsencode, names)))))

    def _fork(self) -> wire.Launch | None:
        name, fds, _, _ = socket.recv_fds(self._channel, 4096, 3)
        if not name:
            raise EOFError
        launch = wire.decode_as(os.pread(fds[0], os.fstat(fds[0]).st_size, 0), type=wire.Launch)
        if not self._folder:
            self._folder = launch.folder
            self._report_read(preloading.preload(launch.spawn))
        parent, pid = os.getpid(), os.fork()
        if not pid:
            self._become_proc(parent, name.decode(), fds)
            inheritance.change_environment(launch.env)
            return launch
        for fd in fds:
            os.close(fd)
        self._procs[pid] = name.decode()
        self._channel.send(wire.encode(wire.ProcState(name.decode(), pid, None)))
        return None

    def _become_proc(self, parent: int, name: str, fds: list[int]) -> None:
        system.die_with_parent()
        if os.getppid() != parent:
            os._exit(1)
        os.setsid()
        os.environ[PROC_VARIABLE] = name
        signal.set_wakeup_fd(-1)
        for signum in (signal.SIGCHLD, *preloading.LATE_MODULES.values()):
            signal.signal(signum, signal.SIG_DFL)
        preloading.tell_server_of_late_modules()
        os.dup2(fds[1], 1)
        os.dup2(fds[2], 2)
        self._channel.close()
        for fd in (*fds, self._wakeup_fd, self._wakeup_writer):
            os.close(fd)
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        if random := sys.modules.get("numpy.random"):
            random.seed()

    def _reap(self) -> bool:
        """Report what has happened to children, and say whether any is left."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = found
                if name := self._procs.get(pid):
                    if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                        del self._procs[pid]
                        self._sweep_at = self._sweep_at or time.monotonic() + _SWEEP_AFTER
                    self._channel.send(wire.encode(wire.ProcState(name, pid, status)))
        except ChildProcessError:
            self._sweep_at = None
            return False
        return True

    def _end_strays(self) -> bool:
        """Signal the processes that dead procs left behind, and say whether there were any."""
        # psutil reads the record of every process on the machine. Most kernels can say that there is no need.
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/task/{os.getpid()}/children") as children:
            if self._procs.keys() >= set(map(int, children.read().split())):
                return False
        import psutil

        strays = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if child.pid in self._procs or os.getsid(child.pid) in self._procs:
                    continue
                if not self._procs or child.environ().get(PROC_VARIABLE) not in self._procs.values():
                    strays += [child, *child.children(recursive=True)]
        now = time.monotonic()
        self._warned = {stray.pid: self._warned.get(stray.pid, now) for stray in strays}
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                if self._warned[stray.pid] == now:
                    stray.terminate()
                elif self._warned[stray.pid] + _GRACE < now:
                    stray.kill()
        return bool(strays)

    def _exit(self) -> NoReturn:
        """The daemon has hung up, or died."""
        procs, self._procs = self._procs, {}
        for pid in procs:
            os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 5 * _GRACE
        while self._reap() and time.monotonic() < deadline:
            self._end_strays()
            time.sleep(_SWEEP_AFTER / 4)
        if os.getppid() != self._daemon and self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)


def _shield() -> None:
    """Survive the signals that the daemon handles for us. An ignored signal would stay ignored in users' children."""
    signums = [int(text) for text in os.environ.pop(SHIELD_VARIABLE, "").split()]
    for signum in signums:
        signal.signal(signum, lambda *_: None)
        signal.siginterrupt(signum, False)

    def unshield() -> None:
        if PROC_VARIABLE in os.environ:  # A proc has forked, not the server.
            for signum in signums:
                signal.signal(signum, signal.SIG_DFL)

    os.register_at_fork(after_in_child=unshield)


def main() -> None:
    gc.disable()
    _shield()
    system.set_name("monarch-forks")
    from monarch_hpc.runtime.proc.main import run

    launch = _ForkServer().serve()
    gc.enable()
    libraries.guard(len(launch.spawn.group.hosts) * launch.spawn.group.per_host)
    run(launch)
