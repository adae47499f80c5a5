"""The life of a controller: it starts a daemon of its own on first use, and stops all that it owns at exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base import exits, keys, network, system
from monarch_hpc.runtime.calls import lookups
from monarch_hpc.runtime.calls.exiting import Exit, is_at_work, unfinished_threads
from monarch_hpc.runtime.calls.future import wait_all
from monarch_hpc.runtime.calls.messenger import NODE
from monarch_hpc.runtime.calls.reports import MeshFailure, show_unread
from monarch_hpc.runtime.calls.supervision import NO_DIMENSIONS, Owner, owned_procs
from monarch_hpc.runtime.controller import console, faults
from monarch_hpc.runtime.controller.ending import ScriptEnd
from monarch_hpc.runtime.protocol import wire

_EXITING = "the controller is exiting"
_HASTE = 0.5  # How long a running endpoint may hold up an exit that is due to an error or a signal.
_SCREEN_HASTE = 5  # And how long a stuck terminal may.
_HOOK_HASTE = 2  # And the script's threads and exit hooks, if a SIGTERM comes after its last line.


def _has_unhandled_failure() -> bool:
    """The news that the script has caught a failure may still be on its way, so a verdict is checked again."""
    return bool(faults.verdict() and faults.settle()) or faults.exiting.is_set()


class Root(Owner):
    def __init__(self) -> None:
        super().__init__("root", [("root", "<root>", NO_DIMENSIONS, 0)])
        self._pid = os.getpid()
        self._terminated = self._leaving = self._is_forced = self._has_failed = self._is_stopped = False
        self._is_stopping = self._is_waiting = False  # While it stops, a SIGTERM interrupts only a wait.
        self._is_overdue = False  # The next SIGTERM is this process's own, to interrupt a thread's join or a hook.
        self._ending: ScriptEnd | None = None
        self._folder = system.private_folder()
        url, key_file = self._listening_place()
        host = wire.host_at(url, key_file)
        theirs, self._lifeline = os.pipe()
        # In a session of its own, it outlives Ctrl-C and Ctrl-Z, and so can end the procs or keep them alive.
        self._daemon = subprocess.Popen(
            [
                sys.executable,
                *system.python_args("runtime.daemon.daemon"),
                self._folder,
                host,
                url,
                key_file or keys.user_key(),
            ],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(theirs)
        os.register_at_fork(after_in_child=self._drop_lifeline)
        NODE.start(self._folder, host, wire.CONTROLLER, wire.address(host, wire.CONTROLLER))
        lookups.start()
        faults.start()
        NODE.is_daemon_alive = lambda: self._daemon.poll() is None
        NODE.soon(lambda: NODE.timers.every(0.25, self._check_daemon))
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self.on_sigterm)

    def _listening_place(self) -> tuple[str, str]:
        """Return the daemon's URL and key. The empty key is the user's, which other hosts can read too."""
        transport = config.current["default_transport"]
        if transport.lower() == "ipc":
            keys.make_key(key_file := f"{self._folder}/key")
            return f"ipc://{self._folder}/link", key_file
        url = f"tcp://{network.join_port(network.reachable_ip(), 0)}" if transport.lower() == "tcp" else transport
        url = network.to_url(url)
        if url.endswith(":0"):
            url = url[:-1] + str(network.reserve_port())
        return url, ""

    def on_failure(self, failure: MeshFailure) -> None:
        if not self._leaving:
            faults.submit(failure)

    def _check_daemon(self) -> None:
        if (status := self._daemon.poll()) is not None:
            text = f"cannot be reached, because this controller's own daemon has died (status {status})."
            NODE.lose_daemon(wire.ExitReason("daemon", text))

    def _drop_lifeline(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1

    def on_sigterm(self, signum: int, frame: Any) -> None:
        if os.getpid() != self._pid:
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)
        elif not self._terminated and not self._is_stopped:  # SLURM sends it twice.
            self._terminated = True
            if self._is_waiting or not (self._is_stopping or threading._SHUTTING_DOWN):  # type: ignore[attr-defined]
                raise SystemExit(128 + signum)
            system.set_exit_status(128 + signum)
            NODE.later(_HOOK_HASTE, self._interrupt_hook)
        elif self._is_overdue and not self._is_stopping:
            self._is_overdue = False
            raise SystemExit(128 + signum)

    def _interrupt_hook(self) -> None:
        if not self._is_stopping:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _is_hasty(self) -> bool:
        crashed = getattr(sys, "last_value", None) is not None and not faults.is_interactive()
        return crashed or exits.was_abrupt.is_set() or self._terminated or self._is_forced or self._has_failed

    def _wait(self, step: Callable[[ScriptEnd], bool]) -> None:
        """Take a step of the orderly end. If the limit or a signal cuts it short, the rest is hasty."""
        ending = self._ending = self._ending or ScriptEnd()
        try:
            try:
                self._is_waiting = True
                if self._terminated or step(ending):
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
        faults.say(f"monarch: killing {ending.describe()}, because {why}. The exit status is {status}.")

    def settle(self) -> None:
        """Let the work that the script has sent run."""
        self._has_failed = faults.exiting.is_set()
        if os.getpid() == self._pid and not self._leaving and not self._is_hasty():
            self._wait(lambda ending: ending.settle(_has_unhandled_failure))

    def stop_all(self) -> None:
        """End all that the controller owns, at exit."""
        if os.getpid() != self._pid or self._leaving:
            return
        self._is_stopping = True
        self.settle()
        if not faults.exiting.is_set() and (verdict := faults.settle()) and not self._is_hasty():
            faults.say(verdict)
            system.set_exit_status(1)
        faults.exiting.set()
        self._leaving = True
        if not self._is_hasty() and not faults.verdict():
            Exit.is_patient = True
            self._wait(lambda ending: ending.stop(self, _EXITING))
            Exit.is_patient = False
            if self._ending and not self._is_forced and (mishaps := self._ending.mishaps()):
                faults.say(f"monarch: exiting with status 1, because a proc died before its end: {mishaps[0]}")
                system.set_exit_status(1)
        self._is_stopped = True
        if self._is_hasty() or faults.verdict():
            for host in {host for procs in list(owned_procs.values()) for host in procs.spawn.group.hosts}:
                NODE.post(wire.address(host), wire.InspectRequest("stacks"))
            limit = config.seconds("mesh_terminate_timeout") + config.seconds("host_timeout")
            stopped = self.stop_children(_EXITING, _HASTE if self._is_hasty() else None)
            with contextlib.suppress(KeyboardInterrupt):
                wait_all([stopped], limit)

    def leave(self) -> None:
        if os.getpid() != self._pid or self._lifeline < 0:
            return
        try:
            self.stop_all()
            console.flush(_SCREEN_HASTE if self._is_hasty() else None)
        finally:
            self._leaving = self._is_stopped = True
            NODE.close()
            show_unread()
            self._drop_lifeline()
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                self._daemon.wait(10)
                shutil.rmtree(self._folder, ignore_errors=True)


_root: list[Root] = []


@atexit.register  # At import: hooks run last to first, so those that the program registers can still use its meshes.
def _leave() -> None:
    for root in _root:
        root.leave()


def stop_all() -> None:
    """For an exit hook that is about to end the hosts."""
    for root in _root:
        root.stop_all()


def on_sigterm(signum: int, frame: Any) -> None:
    """End the script, for a handler that was there before the controller could install its own."""
    if not _root:
        raise exits.abrupt(SystemExit(128 + signum))
    _root[0].on_sigterm(signum, frame)


@functools.cache
def settle_before_executors() -> None:
    """Actors in the controller may need `asyncio.to_thread`, and Python shuts executors down before the exit hooks."""

    def settle() -> None:
        others = [one for one in unfinished_threads() if not one.daemon]
        if all(one in executors._threads_queues and not is_at_work(one) for one in others):  # Or the script goes on.
            _root[0].settle()

    with contextlib.suppress(RuntimeError):
        executors = importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(settle)  # type: ignore[attr-defined]


def start() -> Root:
    _root.append(Root())
    exits.watch_sys_exit()
    # This runs between the script's threads and its exit hooks, which may remove what its last messages need.
    with contextlib.suppress(RuntimeError):  # It is exiting already.
        threading._register_atexit(atexit.register, _root[0].settle)  # type: ignore[attr-defined]
    return _root[0]
