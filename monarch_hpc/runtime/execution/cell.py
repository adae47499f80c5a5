"""One actor's life: its mailbox, its answers, and its end. A `Runner` gives it a thread and runs its code."""

from __future__ import annotations

import logging
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from monarch_hpc.errors import ActorError, CallCancelled, SupervisionError
from monarch_hpc.runtime.base.future import Future, Promise, on_done
from monarch_hpc.runtime.base.locks import RLock
from monarch_hpc.runtime.calls import tracebacks
from monarch_hpc.runtime.calls.caller import Caller
from monarch_hpc.runtime.calls.channel import Port
from monarch_hpc.runtime.calls.reports import MeshFailure, actor_path, reason_of
from monarch_hpc.runtime.calls.supervision import Owner, stopped
from monarch_hpc.runtime.execution.mailbox import Mailbox
from monarch_hpc.runtime.execution.replies import Replies
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.runtime.protocol.stats import printable

logger = logging.getLogger("monarch_hpc")
Key = tuple[str, int]  # A call's sender and port.


class Runner(Protocol):
    def wake(self) -> None: ...
    def cancel(self, key: Key, interrupt: bool) -> None: ...
    def cancel_all(self) -> None: ...
    def interrupt(self) -> bool: ...
    def awaited(self) -> list[Future[Any]]: ...


class ResponsePort(Port[Any]):
    """What an explicit-port endpoint answers through. Until then, or until it is sent on, the actor owes the answer."""

    def __init__(self, cell: Cell, call: wire.Call) -> None:
        address, number = call.port or (call.sender, call.reply)
        super().__init__(address, number, tree.point_in(call.view, call.rank).rank if call.port else call.rank)
        self._call, self._owed, self._replies = wire.replace(call, body=b""), cell.owed, cell.replies
        if number:
            self._owed[id(self._call)] = self._call

    def _is_routed(self) -> bool:
        return self._replies.has_printed

    def _deliver(self, reply: wire.Reply) -> None:
        self._owed.pop(id(self._call), None)
        self._replies.answer(self._call, reply.status, reply.body)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._owed.pop(id(self._call), None) and self._call.port:
            self._replies.release_sender(self._call)
        return super().__reduce__()


class Cell(Owner):
    """Exists from the first message on, which may overtake the spawn, until the actor's code has ended."""

    def __init__(
        self, caller: Caller, replies: Replies, mesh: str, rank: int, launch: Callable[[Cell, wire.Call], None]
    ) -> None:
        super().__init__(f"{mesh}\0{rank}", [("", "", b"", rank)])
        self.mesh, self.rank, self._launch = mesh, rank, launch
        self.messenger, self.exit, self.replies = caller.messenger, caller.exit, replies
        self.spec: wire.ActorSpec | None = None
        self.runner: Runner | None = None
        self.mailbox = Mailbox(caller.messenger)
        self.asleep = False
        self.failures: deque[MeshFailure] = deque()
        self.chores: deque[Callable[[Any], Any]] = deque()  # For the actor's thread, between messages.
        self.cancelled: set[Key] = set()
        self.owed: dict[int, wire.Call] = {}
        self.current: wire.Call | None = None
        self.since = 0.0  # When `current` began.
        self.calls = 0
        self.exit_reason: wire.ExitReason | None = None
        self.error: BaseException | None = None
        self.over: Promise[None] = Promise("an actor to stop.")
        self._exit_lock = RLock()

    def receive(self, call: wire.Call) -> None:
        if self.exit_reason:
            self.replies.give_credit(call)
            return self._refuse(call)
        for ready in self.mailbox.order[call.sender].accept(call.seq, call):
            if ready.method[0] == "<" and ready.method != wire.READY:
                self._control(ready)
            else:
                self.mailbox.put(ready)
        if self.exit_reason:
            self._refuse_queued()
        elif self.asleep:
            self.wake()

    def wake(self) -> None:
        self.asleep = False
        if self.runner:
            self.runner.wake()

    def _control(self, call: wire.Call) -> None:
        self.replies.give_credit(call)
        if call.spawn:
            spec, group = call.spawn
            self.spec = spec
            self.lineage = [*spec.lineage, (spec.name, actor_path(spec, self.rank), spec.view, self.rank)]
            self.group = wire.decode_as(group, type=wire.Group)
            self._launch(self, call)
        elif call.method == wire.STOP:
            self.stop(call.body.decode())
            self._refuse(call)
        elif call.method == wire.FLUSH:
            self.replies.answer(call, wire.OK, codec.NONE)
        else:
            key = (call.sender, wire.decode_as(call.body))
            self.cancelled.add(key)
            self.mailbox.put(wire.replace(call, credit=0))  # When its turn comes, the key can be forgotten.
            if self.runner:
                self.runner.cancel(key, call.method == wire.INTERRUPT)

    def title(self, call: wire.Call) -> str:
        return f"{self.lineage[-1][0]}.{'__init__' if call.spawn else call.method.strip('<>+')}"

    def reply(self, call: wire.Call, status: int, body: wire.Body) -> None:
        """Answer a call that ran. After a failure, such as `abort`, its result no longer counts."""
        if self.exit_reason and not self.exit_reason.orderly:
            self._refuse(call)
        else:
            self.replies.answer(call, status, body)

    def reply_value(self, call: wire.Call, value: Any) -> None:
        if call.reply:
            self.reply(call, wire.OK, codec.NONE if value is None else self.replies.dump_result(call, value))

    def on_error(self, call: wire.Call, error: BaseException, has_port: bool) -> None:
        """Pass an endpoint's exception to its caller if one waits for the result. Otherwise, fail."""
        if isinstance(error, Exception) and call.reply and not has_port:
            return self.reply(call, wire.ERROR, wire.encode(tracebacks.capture(error, self.title(call))))
        if self._is_due_to_exit(error):
            return self.replies.answer(call, wire.CANCELLED, b"")
        self.fail(f"Its endpoint {self.title(call)}", error)
        if not has_port and call.reply:
            self._refuse(call)

    def _is_due_to_exit(self, error: BaseException) -> bool:
        """The script's end cancels idle endpoints and then stops all actors at once, which is no caller's fault."""
        cause = error.exception if isinstance(error, ActorError) else error
        expected = (CallCancelled, SupervisionError) if self.exit_reason else CallCancelled
        return bool(self.exit.origin) and isinstance(cause, expected)

    def on_failure(self, failure: MeshFailure) -> None:
        self.failures.append(failure)
        self.wake()

    def on_undeliverable(self, notice: Any) -> None:
        actor = getattr(self.runner, "actor", None)  # None while its __init__ runs.
        if actor is None or hasattr(type(actor), "_handle_undeliverable_message"):
            self.chores.append(lambda actor: getattr(actor, "_handle_undeliverable_message", lambda _: None)(notice))
            self.wake()

    # Ends.

    def fail(self, where: str, error: BaseException) -> None:
        place = f"rank {tree.point_in(*self.lineage[-1][2:]).rank}, on {socket.gethostname()}"
        summary = tracebacks.summary(error)
        self._fail(f"{where} raised {summary} ({place})\n{tracebacks.format_exception(error)}", self.path, error)

    def escalate(self, failure: MeshFailure, error: BaseException | None) -> None:
        """Fail for a child's failure that `__supervise__` has not handled."""
        why = f"{self.path} did not handle that, and has failed too."
        if error:
            why += f" Its __supervise__ raised:\n{tracebacks.format_exception(error)}"
        first = reason_of(failure)
        self._fail(f"{first.text}\n{why}", first.path or self.path, error or RuntimeError(failure.report()), first)

    def end(self, reason: str, orderly: bool) -> None:
        if orderly:
            self._end(stopped(reason, socket.gethostname()), cancel=False)
        else:
            self._fail(f"It aborted, on {socket.gethostname()}: {reason}", self.path, RuntimeError(reason))

    def stop(self, reason: str) -> None:
        self._end(stopped(reason, socket.gethostname()))

    def _fail(self, text: str, path: str, error: BaseException, first: wire.ExitReason | None = None) -> None:
        hostname, in_actor = (first.hostname, first.in_actor) if first else (socket.gethostname(), True)
        with self._exit_lock:
            if not self.exit_reason:
                self.error = error
                self._end(wire.ExitReason(self.id, text, hostname, False, path, in_actor))
            elif self.exit_reason.orderly:
                logger.warning("%s failed while it was stopping. %s", self.path, text)

    def _end(self, exit_reason: wire.ExitReason, cancel: bool = True) -> None:
        with self._exit_lock:
            if not self.exit_reason:
                text, path = printable(exit_reason.text), exit_reason.path or self.path
                exit_reason = wire.replace(exit_reason, text=text, path=path)
                ended = wire.ActorEnded(self.mesh, self.rank, exit_reason)
                if not exit_reason.orderly:
                    self.exit.failures.append(ended)  # First, since the script's end does not wait for an ended actor.
                self.exit_reason = exit_reason
                if not exit_reason.orderly or not cancel:
                    if self.replies.has_printed:
                        self.replies.drain_output()
                    self.messenger.post(wire.owner_of(self.mesh), ended)
                self.messenger.soon(self._refuse_queued)
        if self.runner and cancel:
            self.runner.cancel_all()
        self.wake()
        if not self.spec:
            self.finish()

    def _refuse_queued(self) -> None:
        early = [call for order in self.mailbox.order.values() for call in order.early.values()]
        others = [] if self.exit.is_proc_ending else self.mailbox.order.keys() - {wire.owner_of(self.mesh)}
        self.mailbox.order.clear()
        for call in early:
            self.replies.give_credit(call)
        for call in [*iter(self.mailbox.take, None), *early]:
            self._refuse(call)
        for sender in others:  # So that they can forget this actor.
            assert self.exit_reason
            self.messenger.post(sender, wire.ActorEnded(self.mesh, self.rank, self.exit_reason))

    def _refuse(self, call: wire.Call) -> None:
        with self._exit_lock:  # The owner must hear first.
            exit_reason = self.exit_reason
        assert exit_reason
        if call.method == wire.STOP:
            on_done(self.over, lambda: self.replies.answer(call, wire.OK, codec.NONE))
        elif call.reply:
            self.replies.answer(wire.replace(call, via=None), wire.DEAD, wire.encode(exit_reason))
        elif call.method[0] != "<":
            notice = wire.Undeliverable(call.actor, self.mesh, self.rank, self.title(call), exit_reason)
            self.messenger.post(call.sender, notice)

    def refuse_owed(self) -> None:
        while self.owed:
            self._refuse(self.owed.popitem()[1])

    def finish(self) -> None:
        """The actor's code has ended, or nobody will wait for it any longer."""
        self.refuse_owed()
        self.error = self.runner = None
        self.failures.clear()
        self.over.set(None)
