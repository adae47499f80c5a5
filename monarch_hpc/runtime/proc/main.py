"""The main function of a proc, which a fork server has just forked."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import importlib
import inspect
import io
import logging
import math
import os
import signal
import socket
import sys
import threading
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from monarch_hpc import config
from monarch_hpc.runtime.base import files, imports, inheritance, system
from monarch_hpc.runtime.calls import codec, exiting, lookups, tracebacks
from monarch_hpc.runtime.calls.exiting import Exit
from monarch_hpc.runtime.calls.future import gather
from monarch_hpc.runtime.calls.messenger import NODE, handles
from monarch_hpc.runtime.calls.reports import MeshFailure, show_unread
from monarch_hpc.runtime.calls.supervision import NO_DIMENSIONS, Owner
from monarch_hpc.runtime.execution import activity, breakpoints, cell, context, registry, settling
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.registry import Process
from monarch_hpc.runtime.execution.runner import SyncRunner
from monarch_hpc.runtime.pickling import children, main_module
from monarch_hpc.runtime.proc import gpus
from monarch_hpc.runtime.protocol import wire

_LAST_WORDS = 0.5  # Before the daemon kills a stopped proc.
_is_set_up = threading.Event()


class _Stream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        cell.printed[0] = True
        return super().write(text)


class _ProcOwner(Owner):
    """Owns what the bootstrap and plain threads spawn."""

    def on_failure(self, failure: MeshFailure) -> None:
        if not Process.exit_reason:
            print(f"{failure.report()}\nThis proc spawned that outside any actor, so it fails too.", file=sys.stderr)
            _exit_now(1)


def run(launch: wire.Launch) -> None:
    spawn = launch.spawn
    system.set_name(f"{spawn.name[:10]}/{launch.rank}")
    for name, fd in (("stdout", 1), ("stderr", 2)):
        file = open(fd, "wb", closefd=False)  # noqa: SIM115
        stream = _Stream(file, "utf-8", "backslashreplace", line_buffering=True)
        for attribute in (name, f"__{name}__"):
            setattr(sys, attribute, stream)
    faulthandler.enable()
    signal.signal(system.INTERRUPT_SIGNAL, _on_interrupt_signal)
    # Like the handler of last resort, this stands back once the program sets logging up itself.
    logging.getLogger().setLevel(logging.INFO)
    logging.lastResort.setLevel(logging.INFO)  # type: ignore[union-attr]
    config.configure(**spawn.settings)
    try:
        os.chdir(spawn.cwd)
    except OSError as refusal:
        lost = f"cannot enter {os.fsdecode(spawn.cwd)} ({refusal.strerror})"
        print(f"monarch: {lost}, so relative paths on this host start at {os.getcwd()}.", file=sys.stderr)
    os.environ.setdefault("WORKSPACE_DIR", system.default_workspace(launch.folder))
    if synced := system.synced_path(launch.folder):
        sys.path[:0] = synced
        os.environ["PYTHONPATH"] = os.pathsep.join([*synced, *filter(None, [os.environ.get("PYTHONPATH")])])
        importlib.invalidate_caches()  # The fork server may have found these folders missing.
    if spawn.script.snapshot:
        from monarch_hpc.runtime.snapshots import activation

        activation.in_proc(os.fsdecode(spawn.script.snapshot))

    gpus.assign(spawn.gpus[launch.rank % spawn.group.per_host], spawn.group.per_host)
    inheritance.note_environment(spawn.env_changes)
    main_module.install(spawn.script)
    children.Family(system.children_socket(launch.folder, spawn.group.name(launch.rank)), is_proc=True)

    Process.name, Process.rank = f"the proc mesh {spawn.name}", launch.rank
    Process.owner, Process.held, Process.main_thread = spawn.owner, [], SimpleQueue()
    context.become_proc(_ProcOwner("proc", [("root", f"<proc {spawn.name} {launch.rank}>", NO_DIMENSIONS, 0)]))
    NODE.start(launch.folder, launch.host, spawn.group.name(launch.rank), spawn.controller)
    atexit.register(_close, os.getpid())
    lookups.start()
    activity.start()
    breakpoints.catch()
    error = _set_up(launch)
    _is_set_up.set()
    NODE.post(spawn.owner, wire.ProcReady(spawn.group.id, launch.rank, error))
    if error:
        NODE.post(NODE.daemon, wire.Kill([NODE.name], f"failed in its bootstrap:\n{error.traceback}\n", 5, 0))
    else:
        NODE.soon(_admit_actors)
    for job in iter(Process.main_thread.get, None):
        job()


def _set_up(launch: wire.Launch) -> wire.Raised | None:
    spawn = launch.spawn
    try:
        if spawn.python != system.VERSIONS:
            raise RuntimeError(
                f"The controller runs {spawn.python}, but {sys.executable} on {socket.gethostname()} runs "
                f"{system.VERSIONS}. Start the workers from the controller's environment."
            )
        if spawn.bind:
            system.bind_to(spawn.bind[launch.rank % spawn.group.per_host])
        if spawn.torch:
            imports.when_imported("torch", partial(inheritance.adopt_torch_settings, spawn.torch))
        if spawn.bootstrap and inspect.isawaitable(result := codec.loads(spawn.bootstrap)()):
            import asyncio

            async def finish() -> None:
                await result

            asyncio.run(finish())
    except Exception as error:
        return tracebacks.capture(error, f"{spawn.name}.bootstrap")
    return None


def _admit_actors() -> None:
    held, Process.held = Process.held or [], None
    for launch in held:
        launch()


@handles(wire.Kill)
def _on_kill(kill: wire.Kill) -> None:
    Exit.is_patient, Cell.is_proc_ending = kill.patience == math.inf, True
    NODE.timers.later(
        min(kill.patience, max(kill.deadline - 2 * _LAST_WORDS, kill.deadline / 2)), partial(_interrupt_endpoints, kill)
    )
    NODE.timers.later(max(kill.deadline - _LAST_WORDS, kill.deadline / 2), partial(_before_kill, kill))
    if Process.exit_reason:
        return
    Process.exit_reason = f"its proc {kill.reason}"
    if Exit.is_patient:  # Not for the actors that the program had stopped before.
        stopped = [actor for actor in list(registry.live.values()) if actor.ending]
        NODE.timers.later(config.seconds("stop_actor_timeout"), partial(_give_up_on_endpoints, stopped))
    ends = [
        registry.stop(lambda _: True, Process.exit_reason),
        context.process().stop_children(Process.exit_reason, exiting.patience()),
    ]
    if Process.held is not None:
        _give_up_on_endpoints(None)
    gather(ends)._when_done(lambda: NODE.soon(_leave))


def _interrupt_endpoints(kill: wire.Kill) -> None:
    """Their `finally` blocks get a moment, unless procs wait to take these ones' place."""
    work = settling.last_work()
    runners = [actor.runner for actor in list(registry.live.values()) if actor.runner and kill.patience >= _LAST_WORDS]
    is_unwinding = any([runner.interrupt() for runner in runners])  # noqa: C419
    if is_unwinding and not kill.is_hasty:
        _report(work, "is interrupted", kill)
    NODE.timers.later(_LAST_WORDS * is_unwinding, partial(_give_up_on_endpoints, None))


def _on_interrupt_signal(*_: object) -> None:
    if Process.main_actor and isinstance(runner := Process.main_actor.runner, SyncRunner):
        runner.on_interrupt_signal()


def _give_up_on_endpoints(actors: list[Cell] | None) -> None:
    for actor in list(registry.live.values()) if actors is None else actors:
        if actor.current or not actor.runner:
            actor.finish()


def _before_kill(kill: wire.Kill) -> None:
    if not kill.is_hasty:
        _report(settling.last_work(), "is killed", kill)
    files.flush_all()


def _report(work: list[wire.Work], fate: str, kill: wire.Kill) -> None:
    print(
        f"monarch: rank {Process.rank} of {Process.name} was stopped, and {fate} before the end of "
        f"{'; '.join(one.what for one in work)}. It has {kill.deadline:g} s (mesh_terminate_timeout).",
        file=sys.stderr,
    )


def _close(pid: int) -> None:
    if os.getpid() == pid:
        files.flush_all()
        NODE.close()
        show_unread()


def _leave() -> None:
    assert Process.main_thread
    if not _is_set_up.is_set() or (Process.main_actor and Process.main_actor.current):
        _exit_now(0)
    Process.main_thread.put(None)


def _exit_now(status: int) -> NoReturn:
    files.flush_all()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
