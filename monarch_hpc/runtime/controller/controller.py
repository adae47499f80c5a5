"""The life of a controller: it starts a daemon of its own on first use, and stops all that it owns at exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base import exits, system
from monarch_hpc.runtime.base.future import wait_all
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.exiting import is_at_work, unfinished_threads
from monarch_hpc.runtime.calls.reports import MeshFailure
from monarch_hpc.runtime.calls.supervision import NO_DIMENSIONS, Owner
from monarch_hpc.runtime.controller.console import Console
from monarch_hpc.runtime.controller.ending import ScriptEnd
from monarch_hpc.runtime.controller.faults import FaultMonitor, is_interactive, say
from monarch_hpc.runtime.controller.own_daemon import OwnDaemon
from monarch_hpc.runtime.execution.wiring import Runtime
from monarch_hpc.runtime.messaging.inbox import Handlers
from monarch_hpc.runtime.protocol import stats, wire

_EXITING = "the controller is exiting"
_HASTE = 0.5  # How long a running endpoint may hold up an exit that is due to an error or a signal.
_SCREEN_HASTE = 5  # And how long a stuck terminal may.
_HOOK_HASTE = 2  # And the script's threads and exit hooks, if a SIGTERM comes after its last line.


class Controller(Owner):
    """The root of all ownership. It makes this process's runtime, with the parts that only a controller has."""

    def __init__(self) -> None:
        super().__init__("root", [("root", "<root>", NO_DIMENSIONS, 0)])
        self._pid = os.getpid()
        # Why the exit is hasty, if it is: a SIGTERM, a wait that was cut short, or a fault that nobody handled.
        self._terminated = self._is_forced = self._has_failed = False
        # How far `stop_all` is: it has begun, failures count no longer, and the orderly part is over.
        self._is_stopping = self._leaving = self._is_stopped = False
        self._is_waiting = False  # While it stops, a SIGTERM interrupts only a wait.
        self._is_overdue = False  # The next SIGTERM is this process's own, to interrupt a thread's join or a hook.
        self._script_end: ScriptEnd | None = None
        self.runtime = runtime = Runtime(self)
        self._messenger = messenger = runtime.messenger
        self.console, self.faults = Console(messenger), FaultMonitor(messenger)
        self._daemon = daemon = OwnDaemon()
        runtime.registry.before_async_thread = functools.cache(self._settle_before_executors)
        handlers: Handlers = {wire.Output: self.console.on_output, wire.FailureSeen: self.faults.on_failure_seen}
        name = wire.CONTROLLER
        runtime.start(handlers, daemon.folder, daemon.host, name, wire.address(daemon.host, name))
        self.faults.thread.start()
        daemon.watch(messenger)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self.on_sigterm)

    def _has_unhandled_failure(self) -> bool:
        """The news that the script has caught a failure may still be on its way, so a verdict is checked again."""
        return bool(self.faults.verdict() and self.faults.settle()) or self.faults.exiting.is_set()

    def on_failure(self, failure: MeshFailure) -> None:
        if not self._leaving:
            self.faults.submit(failure)

    def on_sigterm(self, signum: int, frame: Any) -> None:
        if os.getpid() != self._pid:
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)
        elif not self._terminated and not self._is_stopped:  # SLURM sends it twice.
            self._terminated = True
            if self._is_waiting or not (self._is_stopping or threading._SHUTTING_DOWN):  # type: ignore[attr-defined]
                raise SystemExit(128 + signum)
            system.set_exit_status(128 + signum)
            self._messenger.later(_HOOK_HASTE, self._interrupt_hook)
        elif self._is_overdue and not self._is_stopping:
            self._is_overdue = False
            raise SystemExit(128 + signum)

    def _interrupt_hook(self) -> None:
        if not self._is_stopping:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _is_hasty(self) -> bool:
        crashed = getattr(sys, "last_value", None) is not None and not is_interactive()
        return crashed or exits.was_abrupt.is_set() or self._terminated or self._is_forced or self._has_failed

    def _wait(self, step: Callable[[ScriptEnd], bool]) -> None:
        """Take a step of the orderly end. If the limit or a signal cuts it short, the rest is hasty."""
        end = self._script_end = self._script_end or ScriptEnd(self.runtime.senders)
        try:
            try:
                self._is_waiting = True
                if self._terminated or step(end):
                    return
            finally:
                self._is_waiting = False
            status, why = 1, f"it has not ended within {config.current['exit_timeout']} (exit_timeout)"
        except KeyboardInterrupt:
            status, why = 128 + signal.SIGINT, "of Ctrl-C"
        except SystemExit:
            status, why = 128 + signal.SIGTERM, "of SIGTERM"
        self._is_forced = True
        system.set_exit_status(status)
        say(f"monarch: killing {end.describe()}, because {why}. The exit status is {status}.")

    def settle(self) -> None:
        """Let the work that the script has sent run."""
        self._has_failed = self.faults.exiting.is_set()
        if os.getpid() == self._pid and not self._leaving and not self._is_hasty():
            self._wait(lambda end: end.settle(self._has_unhandled_failure))

    def _settle_before_executors(self) -> None:
        """Actors in the controller may need `asyncio.to_thread`, and Python ends executors before the exit hooks."""

        def settle() -> None:
            others = [one for one in unfinished_threads() if not one.daemon]
            # With any other thread, the script goes on.
            if all(one in executors._threads_queues and not is_at_work(one) for one in others):
                self.settle()

        with contextlib.suppress(RuntimeError):
            executors = importlib.import_module("concurrent.futures.thread")
            threading._register_atexit(settle)  # type: ignore[attr-defined]

    def stop_all(self) -> None:
        """End all that the controller owns, at exit."""
        if os.getpid() != self._pid or self._leaving:
            return
        self._is_stopping = True
        self.settle()
        if not self.faults.exiting.is_set() and (verdict := self.faults.settle()) and not self._is_hasty():
            say(verdict)
            system.set_exit_status(1)
        self.faults.exiting.set()
        self._leaving = True
        if not self._is_hasty() and not self.faults.verdict():
            self.runtime.exit.is_patient = True
            self._wait(lambda end: end.stop(self, _EXITING))
            self.runtime.exit.is_patient = False
            if self._script_end and not self._is_forced and (mishaps := self._script_end.mishaps()):
                say(f"monarch: exiting with status 1, because a proc died before its end: {mishaps[0]}")
                system.set_exit_status(1)
        self._is_stopped = True
        if self._is_hasty() or self.faults.verdict():
            owned = list(self.runtime.supervisor.procs.values())
            for host in {host for procs in owned for host in procs.spawn.group.hosts}:
                self._messenger.post(wire.address(host), wire.InspectRequest(stats.STACKS))
            limit = config.seconds("mesh_terminate_timeout") + config.seconds("host_timeout")
            stopped = self.stop_children(_EXITING, _HASTE if self._is_hasty() else None)
            with contextlib.suppress(KeyboardInterrupt):
                wait_all([stopped], limit)

    def leave(self) -> None:
        if os.getpid() != self._pid or self._daemon.is_let_go:
            return
        try:
            self.stop_all()
            self.console.flush(_SCREEN_HASTE if self._is_hasty() else None)
        finally:
            self._leaving = self._is_stopped = True
            self.runtime.close()
            self._daemon.stop()


def start() -> Runtime:
    config.read_variables()
    controller = Controller()
    context.install(controller.runtime)
    exits.watch_sys_exit()
    # This runs between the script's threads and its exit hooks, which may remove what its last messages need.
    with contextlib.suppress(RuntimeError):  # It is exiting already.
        threading._register_atexit(atexit.register, controller.settle)  # type: ignore[attr-defined]
    return controller.runtime


def here() -> Controller | None:
    """Return the controller, if this process is one by now."""
    owner = context.started and context.started.owner
    return owner if isinstance(owner, Controller) else None


@atexit.register  # At import: hooks run last to first, so those that the program registers can still use its meshes.
def _leave() -> None:
    if controller := here():
        controller.leave()


def stop_all() -> None:
    """For an exit hook that is about to end the hosts."""
    if controller := here():
        controller.stop_all()


def on_sigterm(signum: int, frame: Any) -> None:
    """End the script, for a handler that was there before the controller could install its own."""
    if not (controller := here()):
        raise exits.abrupt(SystemExit(128 + signum))
    controller.on_sigterm(signum, frame)


def default_fault_hook(failure: MeshFailure) -> None:
    """Print the report. Then exit with status 1, unless the failure is raised to a caller in time."""
    if controller := here():
        controller.faults.report(failure)
    else:
        say(f"monarch: {failure.report()}")
