"""A proc's life once it is set up: it joins the job, runs an actor on its main thread, and ends when it is told to."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from monarch_hpc import config
from monarch_hpc.runtime.base import files
from monarch_hpc.runtime.base.future import gather, on_done
from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.reports import MeshFailure
from monarch_hpc.runtime.calls.supervision import NO_DIMENSIONS, Owner
from monarch_hpc.runtime.execution.cell import Cell
from monarch_hpc.runtime.execution.runner import SyncRunner
from monarch_hpc.runtime.execution.wiring import Runtime
from monarch_hpc.runtime.protocol import wire

_LAST_WORDS = 0.5  # Before the daemon kills a stopped proc.


class Proc(Owner):
    """Makes this process's runtime, and owns what the bootstrap and plain threads spawn."""

    def __init__(self, launch: wire.Launch) -> None:
        spawn, rank = launch.spawn, launch.rank
        super().__init__("proc", [("root", f"<proc {spawn.name} {rank}>", NO_DIMENSIONS, 0)])
        self.runtime = runtime = Runtime(self)
        self._launch, self._is_set_up = launch, False
        self._messenger, self._registry, self._reporter = runtime.messenger, runtime.registry, runtime.reporter
        self._main_thread: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._reporter.name, self._reporter.rank = f"the proc mesh {spawn.name}", rank
        self._registry.outlived_by, self._registry.held, self._registry.main_thread = spawn.owner, [], self._main_thread

    def join(self) -> None:
        """Take messages from now on. Actors wait until `serve`."""
        launch, name = self._launch, self._launch.spawn.group.name(self._launch.rank)
        context.install(self.runtime)  # First, or a use of the API on another thread would start a controller.
        self.runtime.start({wire.Kill: self.on_kill}, launch.folder, launch.host, name, launch.spawn.controller)
        atexit.register(self._close, os.getpid())
        self.runtime.breakpoints.catch()

    def serve(self, error: wire.Raised | None) -> None:
        """Tell the owner how the bootstrap went, and lend the main thread to actors until the proc is stopped."""
        messenger, spawn, self._is_set_up = self._messenger, self._launch.spawn, True
        messenger.post(spawn.owner, wire.ProcReady(spawn.group.id, self._launch.rank, error))
        if error:
            reason = f"failed in its bootstrap:\n{error.traceback}\n"
            messenger.post(messenger.daemon, wire.Kill([messenger.name], reason, 5, 0))
        else:
            messenger.soon(self._admit_actors)
        for job in iter(self._main_thread.get, None):
            job()

    def on_failure(self, failure: MeshFailure) -> None:
        if not self.runtime.exit.reason:
            print(f"{failure.report()}\nThis proc spawned that outside any actor, so it fails too.", file=sys.stderr)
            _exit_now(1)

    def _admit_actors(self) -> None:
        held, self._registry.held = self._registry.held or [], None
        for launch in held:
            launch()

    def on_kill(self, kill: wire.Kill) -> None:
        exit, later = self.runtime.exit, self._messenger.timers.later
        exit.is_patient, exit.is_proc_ending = kill.patience == math.inf, True
        last_chance = max(kill.deadline - 2 * _LAST_WORDS, kill.deadline / 2)
        later(min(kill.patience, last_chance), partial(self._interrupt_endpoints, kill))
        later(max(kill.deadline - _LAST_WORDS, kill.deadline / 2), partial(self._before_kill, kill))
        if exit.reason:
            return
        exit.reason = f"its proc {kill.reason}"
        if exit.is_patient:  # Not for the actors that the program had stopped before.
            stopped = [actor for actor in self._registry.actors() if actor.exit_reason]
            later(config.seconds("stop_actor_timeout"), partial(self._give_up_on_endpoints, stopped))
        ends = [self._registry.stop(lambda _: True, exit.reason), self.stop_children(exit.reason, exit.patience())]
        if self._registry.held is not None:
            self._give_up_on_endpoints(None)
        on_done(gather(ends), lambda: self._messenger.soon(self._leave))

    def _interrupt_endpoints(self, kill: wire.Kill) -> None:
        """Their `finally` blocks get a moment, unless procs wait to take these ones' place."""
        work = self._reporter.last_work()
        runners = [actor.runner for actor in self._registry.actors() if actor.runner and kill.patience >= _LAST_WORDS]
        is_unwinding = any([runner.interrupt() for runner in runners])  # noqa: C419
        if is_unwinding and not kill.is_hasty:
            self._report(work, "is interrupted", kill)
        self._messenger.timers.later(_LAST_WORDS * is_unwinding, partial(self._give_up_on_endpoints, None))

    def on_interrupt_signal(self, *_: object) -> None:
        if self._registry.main_actor and isinstance(runner := self._registry.main_actor.runner, SyncRunner):
            runner.on_interrupt_signal()

    def _give_up_on_endpoints(self, actors: list[Cell] | None) -> None:
        for actor in self._registry.actors() if actors is None else actors:
            if actor.current or not actor.runner:
                actor.finish()

    def _before_kill(self, kill: wire.Kill) -> None:
        if not kill.is_hasty:
            self._report(self._reporter.last_work(), "is killed", kill)
        files.flush_all()

    def _report(self, work: list[wire.Work], fate: str, kill: wire.Kill) -> None:
        print(
            f"monarch: rank {self._reporter.rank} of {self._reporter.name} was stopped, and {fate} before the end of "
            f"{'; '.join(one.what for one in work)}. It has {kill.deadline:g} s (mesh_terminate_timeout).",
            file=sys.stderr,
        )

    def _close(self, pid: int) -> None:
        if os.getpid() == pid:
            files.flush_all()
            self.runtime.close()

    def _leave(self) -> None:
        if not self._is_set_up or (self._registry.main_actor and self._registry.main_actor.current):
            _exit_now(0)
        self._main_thread.put(None)


def _exit_now(status: int) -> NoReturn:
    files.flush_all()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
