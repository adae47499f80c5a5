"""This process as a member of a job: where it is, whom it watches, its connections, and its output.

A plain connection carries raw bytes. One end calls `listen`, and sends the other its `DialToken` in a call. `dial`
gives up after `CONNECT_TIMEOUT` seconds.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from monarch_hpc.runtime.base import system
from monarch_hpc.runtime.controller import controller
from monarch_hpc.runtime.controller.controller import on_sigterm, stop_all
from monarch_hpc.runtime.controller.faults import is_interactive
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.protocol.wire import DialToken
from monarch_hpc.runtime.sockets import dial_tokens, streams, transport
from monarch_hpc.runtime.sockets.streams import CONNECT_TIMEOUT, dial, limit_silence, receive_into


def start() -> None:
    """Make this process a controller, unless it is one already or is a proc. Any other use of the runtime does too."""
    runtime()


def is_controller() -> bool:
    """Say whether this process runs the script."""
    return controller.here() is not None


def is_terminated() -> bool:
    """Say whether a SIGTERM is ending the script."""
    return bool((root := controller.here()) and root._terminated)


def before_exit(action: Callable[[], object]) -> None:
    """Do something once the script's last line has run, before its end waits for calls and stops its meshes."""
    with contextlib.suppress(RuntimeError):  # Python is exiting already.
        threading._register_atexit(action)  # type: ignore[attr-defined]


def address() -> str:
    """Return the address of this process, which no other has."""
    return runtime().messenger.address


def host() -> str:
    """Return the id of this host's daemon, as `ProcGroup.hosts` has it."""
    return runtime().messenger.host


def served_at() -> str | None:
    """Return the name or IP at which this host's daemon is reached, if that is over the network."""
    return dial_tokens.place_of(host()) if wire.url_and_key(host())[0].startswith("tcp://") else None


def may_be_dialled() -> bool:
    """Say whether other hosts can be expected to connect here. A controller's host often admits nobody."""
    return runtime().messenger.may_be_dialled(address())


def listen() -> streams.OneShotListener:
    """Listen for one connection, where other hosts reach this one."""
    return streams.OneShotListener(host())


def folder() -> str:
    """Return the private folder of this host's daemon, which ends with it."""
    return runtime().messenger.folder


def started_at() -> float:
    """Return when this process joined its daemon, as a time to compare with those of files."""
    return os.stat(transport.socket_files(folder(), runtime().messenger.name)[0]).st_ctime


def default_workspace() -> str:
    """Return where a sync puts its files on this host, unless `$WORKSPACE_DIR` names a place."""
    return system.default_workspace(folder())


def synced_path() -> list[str]:
    """Return the folders that syncs have put first on the import path of this host's procs."""
    return system.synced_path(folder())


def extend_synced_path(folders: list[str]) -> None:
    """Have this host's later procs import from these folders before any others."""
    system.write_synced_path(folder(), [*folders, *synced_path()])


def watch(address: str, on_end: Callable[[], object]) -> None:
    """Call `on_end` once when another process is gone, or if it is already. It runs on the I/O thread: never block."""

    def notify(reason: wire.ExitReason, whole_host: bool) -> None:
        on_end()

    runtime().messenger.watch([address], lambda _: notify)


def idler() -> tuple[Callable[[float], None], Callable[[], None]]:
    """Return how this thread sleeps for at most some seconds, and how any other wakes it.

    While it sleeps it reads this process's answers in place of the I/O thread, which saves a switch for each.
    """
    inbox = runtime().messenger.inbox
    waiter = inbox.deputy()
    return lambda seconds: inbox.read() if waiter.sleep(seconds) else None, waiter.wake


def say(line: str) -> None:
    """In the controller, show a line in its turn among the procs' output."""
    if root := controller.here():
        root.console.say(line)


def drain_output_before_reply() -> None:
    """Have all that this proc has written reach the controller before its next answer does."""
    runtime().registry.replies.has_printed = True
