"""A daemon's procs: starting them through fork servers, ending them, and telling how they died."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from monarch_hpc.runtime.base import inheritance, system
from monarch_hpc.runtime.daemon import forkserver, preloading
from monarch_hpc.runtime.daemon.output import Capture, Forwarder
from monarch_hpc.runtime.daemon.preforked import PreforkedServer
from monarch_hpc.runtime.protocol import wire

ServerProcess = subprocess.Popen[bytes] | PreforkedServer

_TICK = 0.5
_FORKS_IN_FLIGHT = 32
_IDLE_SERVERS = 2
_LONGEST_REPORT = 1 << 17
_DEFAULT_COMMAND = wire.ProcCommand("", None, [], {}, True)


@dataclass
class ManagedProc:
    name: str
    launch: wire.Launch
    capture: Capture
    oom_kills: int
    pid: int = 0
    stopped_for: float | None = None  # Seconds under SIGSTOP.
    stop_reason: tuple[str, bool] | None = None  # Why the daemon ends it, and whether that is in order.
    is_killed: bool = False  # If it has no pid yet, it is killed as soon as it has.


class _ServerHandle:
    """The daemon's end of one fork server."""

    def __init__(self, process: ServerProcess, channel: socket.socket, errors: BinaryIO) -> None:
        self.process, self.channel, self.errors = process, channel, errors
        self.procs: dict[str, ManagedProc] = {}
        self.waiting: deque[ManagedProc] = deque()
        self.in_flight = 0
        self.kind, self.env = "", dict[str, str]()  # What it was started for.
        self.read: set[str] | None = None  # The variables that its imports have looked up, once they are done.

    def suits(self, env: dict[str, str]) -> bool:
        """Libraries read variables when they are imported, so a proc must agree with its server on those."""
        changed = inheritance.differences(self.env, env)
        return not any(
            self.read is None or one in self.read or preloading.READ_UNSEEN.fullmatch(one) for one in changed
        )

    @staticmethod
    def start(command: wire.ProcCommand, env: dict[str, str]) -> _ServerHandle:
        program = command.program or env.get(system.PYTHON_VARIABLE) or sys.executable
        channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(channel)
            # What it prints matters only if it fails, and then nothing may be left to read a pipe.
            errors = undo.enter_context(open(system.memory_file("errors"), "rb"))
            process = subprocess.Popen(
                [command.arg0 or program, *(command.args if command.program else system.FORK_SERVER_ARGS)],
                executable=program,
                env={**env, forkserver.CHANNEL_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            undo.pop_all()
        return _ServerHandle(process, channel, errors)

    def send_waiting(self) -> None:
        """Ask for a few procs at a time, so that neither end ever blocks on the channel."""
        while self.waiting and self.in_flight < _FORKS_IN_FLIGHT:
            proc = self.waiting.popleft()
            self.in_flight += 1
            with open(system.memory_file("launch"), "wb") as file, contextlib.suppress(ConnectionError):
                file.write(wire.encode(proc.launch))
                file.flush()
                socket.send_fds(self.channel, [proc.name.encode()], [file.fileno(), *proc.capture.ends])
            _close_ends(proc)


def _close_ends(proc: ManagedProc) -> None:
    while proc.capture.ends:
        os.close(proc.capture.ends.pop())


def _environment(spawn: wire.Spawn, command: wire.ProcCommand, shield: set[int]) -> dict[str, str]:
    base = inheritance.host_environment(spawn.shell, spawn.env_changes) if spawn.env is None else spawn.env
    inherited = base if command.inherit_env else {}
    env = inheritance.without_task({os.fsdecode(name): os.fsdecode(value) for name, value in inherited.items()})
    env.pop(system.PROC_VARIABLE, None)
    env = inheritance.with_threads(env, max(system.cpu_count() // spawn.group.per_host, 1))
    env[forkserver.SHIELD_VARIABLE] = " ".join(str(int(signum)) for signum in sorted(shield))
    return {name: value for name, value in {**env, **command.env}.items() if value is not None}


class ProcManager:
    """Calls `ended` once for each proc that it was asked to start."""

    def __init__(
        self, forwarder: Forwarder, log_dir: str, keeps_logs: bool, ended: Callable[[str, wire.ExitReason], None]
    ) -> None:
        self._loop, self._forwarder, self._ended = forwarder.loop, forwarder, ended
        self.log_dir, self.keeps_logs = log_dir, keeps_logs
        self.procs: dict[str, ManagedProc] = {}
        self.shield: set[int] = set()
        self._servers: list[_ServerHandle] = []  # The one used last comes last.
        self._retired: list[ServerProcess] = []
        self.preforked: PreforkedServer | None = None
        self._loop.every(_TICK, self._tick)

    def start(self, launches: list[wire.Launch]) -> None:
        """Start procs of one group."""
        oom_kills = system.oom_kills()
        for launch in launches:
            spawn = launch.spawn
            name = spawn.group.name(launch.rank)
            try:
                capture = Capture(self._forwarder, launch, self.log_dir)
                self.procs[name] = proc = ManagedProc(name, launch, capture, oom_kills)
                server = self._server_for(proc)
            except (OSError, ValueError) as error:
                self._report_end(name, f"could not be started: {error}")
                continue
            server.procs[name] = proc
            server.waiting.append(proc)
            server.send_waiting()

    def _server_for(self, proc: ManagedProc) -> _ServerHandle:
        spawn, rank = proc.launch.spawn, proc.launch.rank
        command = spawn.commands.get(rank) or spawn.commands.get(-1) or _DEFAULT_COMMAND
        env = _environment(spawn, command, self.shield)
        # A user's own program may do anything for the proc that it starts, so it runs once for each.
        kind = repr((command, spawn.path, spawn.preload, command.program and proc.name))
        if server := next((one for one in self._servers if one.kind == kind and one.suits(env)), None):
            self._servers.remove(server)
            proc.launch = wire.replace(proc.launch, env=inheritance.encoded(inheritance.differences(server.env, env)))
        else:
            preforked = self.preforked
            if preforked and not command.program and system.PYTHON_VARIABLE not in env and preforked.adopt(env):
                server, self.preforked = _ServerHandle(preforked, preforked.channel, preforked.errors), None
            else:
                server = _ServerHandle.start(command, env)
            server.kind, server.env = kind, env
            self._loop.add_reader(server.channel.fileno(), partial(self._on_report, server))
        self._servers.append(server)
        return server

    def _on_report(self, server: _ServerHandle) -> None:
        try:
            frame = server.channel.recv(_LONGEST_REPORT, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            frame = b""
        if not frame:
            return self._on_server_lost(server)
        state = wire.decode(frame)
        if isinstance(state, wire.VariablesRead):
            server.read = {*(server.read or ()), *map(os.fsdecode, state.names)}
            return
        proc = server.procs[state.name]
        if state.status is None:
            proc.pid = state.pid
            server.in_flight -= 1
            server.send_waiting()
            if proc.is_killed:
                self.kill(proc)
        elif os.WIFSTOPPED(state.status) or os.WIFCONTINUED(state.status):
            proc.stopped_for = 0 if os.WIFSTOPPED(state.status) else None
        else:
            del server.procs[state.name]
            killed = os.WIFSIGNALED(state.status) and os.WTERMSIG(state.status) == signal.SIGKILL
            memory = ": out of memory" if killed and system.oom_kills() > proc.oom_kills else ""
            what = system.describe_exit(os.waitstatus_to_exitcode(state.status)) + memory
            self._report_end(proc.name, what, bool(state.status) and not proc.is_killed)
            for idle in [one for one in self._servers if not one.procs][:-_IDLE_SERVERS]:
                self._retire(idle)

    def _on_server_lost(self, server: _ServerHandle) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        code = server.process.returncode
        how = "hung up" if code is None else system.describe_exit(code)
        size = os.fstat(server.errors.fileno()).st_size
        said = os.pread(server.errors.fileno(), 2000, max(size - 2000, 0)).decode(errors="replace").strip()
        self._retire(server)
        for proc in server.procs.values():
            self.kill(proc)
            what = "lost its parent, which" if proc.pid else "could not be started: its program"
            self._report_end(proc.name, f"{what} {how}" + (f". It said:\n{said}\n" if said else ""))

    def _retire(self, server: _ServerHandle) -> None:
        self._servers.remove(server)
        self._loop.remove_reader(server.channel.fileno())
        server.channel.close()
        server.errors.close()
        self._retired.append(server.process)

    def _report_end(self, name: str, what: str, is_mishap: bool = False) -> None:
        proc, mishap = self.procs.pop(name, None), what * is_mishap
        what, orderly = (proc and proc.stop_reason) or (what, False)
        text = what if what.endswith("\n") else what + "."
        if proc:
            _close_ends(proc)
            proc.capture.close()
            lines = proc.capture.last_lines(proc.launch.spawn.settings.get("tail_log_lines", 0))
            if lines and not orderly:
                place = f", of all in {proc.capture.path}" if self.keeps_logs else ""
                text += f"\nIts last output{place}:\n" + "\n".join(f"  {line}" for line in lines)
        self._ended(name, wire.ExitReason(name, text.rstrip(), socket.gethostname(), orderly, mishap=mishap))

    def kill(self, proc: ManagedProc) -> None:
        proc.is_killed = True
        if proc.pid and self.procs.get(proc.name) is proc:
            with contextlib.suppress(ProcessLookupError):
                os.kill(proc.pid, signal.SIGKILL)

    def _tick(self) -> None:
        self._retired = [process for process in self._retired if process.poll() is None]
        for proc in self.procs.values():
            if proc.stopped_for is not None:
                proc.stopped_for += _TICK
                if proc.stopped_for > (limit := proc.launch.spawn.timeouts.silence):
                    proc.stop_reason = f"was stopped by SIGSTOP for over {limit:g} s (host_timeout), and killed", False
                    self.kill(proc)
        for server in list(self._servers):
            # A server that hangs in an import would otherwise keep its procs from ever being stopped.
            if server.procs and all(proc.is_killed and not proc.pid for proc in server.procs.values()):
                server.process.kill()
                self._on_server_lost(server)

    def close(self) -> None:
        """Return when the fork servers, and with them all procs, are gone."""
        for server in list(self._servers):
            self._retire(server)
        if self.preforked:
            self.preforked.kill()
            self._retired.append(self.preforked)
        for process in self._retired:
            try:
                process.wait(6)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for name in list(self.procs):
            self._report_end(name, "was killed when its daemon ended")
