"""The runtime of one process: all its parts, and the table of which part handles each message."""

from __future__ import annotations

from functools import partial
from typing import cast

from monarch_hpc.runtime.calls import context
from monarch_hpc.runtime.calls.caller import Caller
from monarch_hpc.runtime.calls.supervision import Owner
from monarch_hpc.runtime.execution import activity, introspection
from monarch_hpc.runtime.execution.breakpoints import Breakpoints
from monarch_hpc.runtime.execution.deadlock import DeadlockDetector
from monarch_hpc.runtime.execution.registry import ActorRegistry
from monarch_hpc.runtime.execution.settling import WorkReporter
from monarch_hpc.runtime.messaging.inbox import Handlers
from monarch_hpc.runtime.protocol import wire


class Runtime(Caller):
    """A proc or a controller makes one. It has no socket or thread until `start`."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self.log, self.breakpoints = activity.SpanLog(), Breakpoints(self.messenger)
        self.registry = ActorRegistry(self, self.log, self.breakpoints)
        self.deadlocks = DeadlockDetector(self.messenger, self.registry)
        self.reporter = WorkReporter(self, self.registry)
        # Each runs on the I/O thread, and must not block. The messenger adds those of its shortcuts.
        self.handlers: Handlers = {
            wire.Call: self.registry.on_call,
            wire.Undeliverable: self.registry.on_undeliverable,
            wire.StatusQuery: self.registry.on_status_query,
            wire.Answer: self.messenger.on_answer,
            wire.Reply: self.messenger.on_reply,
            wire.Merged: self.messenger.on_merged,
            wire.Died: self.messenger.on_died,
            wire.HostLost: self.messenger.on_host_lost,
            wire.Arrived: lambda _: None,
            wire.Credit: self.senders.on_credit,
            wire.ActorEnded: self.senders.on_actor_ended,
            wire.ProcReady: self.supervisor.on_proc_ready,
            wire.Post: self.channels.on_post,
            wire.Room: self.channels.on_room,
            wire.Lookup: self.lookups.on_lookup,
            wire.Notice: self.host_news.on_notice,
            wire.Outage: self.host_news.on_outage,
            wire.Probe: self.deadlocks.on_probe,
            wire.Settle: self.reporter.on_settle,
            wire.InspectRequest: partial(introspection.answer, self.messenger, self.registry, self.log),
        }

    def start(self, handlers: Handlers, folder: str, host: str, name: str, controller: str) -> None:
        """Join the job. `handlers` are for the messages that only a proc, or only a controller, gets."""
        self.handlers.update(handlers)
        self.messenger.start(folder, host, name, controller, self.handlers)
        self.lookups.start()
        activity.dump_stacks_on_signal(self.messenger)
        self.log.mark_log_records()

    def close(self) -> None:
        self.messenger.close()
        self.senders.close()


def runtime() -> Runtime:
    """Return this process's runtime, which is `context.caller()` with all its parts in view."""
    return cast(Runtime, context.caller())
