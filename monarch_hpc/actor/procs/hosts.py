"""One host, as this process knows it."""

from __future__ import annotations

import socket
from functools import partial

from monarch_hpc.runtime.base.future import Future, on_done, then
from monarch_hpc.runtime.calls.pending import Question, ask_daemon
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.messaging.messenger import timeouts
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets import dial_tokens


class Host:
    """Watched from the first question on. Once lost it stays so; a new attach makes a new `Host`."""

    def __init__(self, id: str, hostname: str | None = None) -> None:
        self._messenger = runtime().messenger
        self.id, self.url = id, wire.url_and_key(id)[0]
        self.hostname = hostname or (dial_tokens.place_of(id) if self.url.startswith("tcp") else socket.gethostname())
        self.lost: wire.ExitReason | None = None
        self._questions: set[Question] = set()
        self._facts: Future[wire.HostFacts] | None = None

    def facts(self) -> Future[wire.HostFacts]:
        """Return what the host said when first asked."""
        if self._facts is None:
            limits = timeouts("mesh_attach_config_timeout")
            self._messenger.watch([wire.address(self.id)], lambda _: self._on_lost, limits)
            self._facts = self._ask("facts")
        return self._facts

    def ask(self, verb: str) -> Future[wire.HostFacts]:
        self.facts()
        return self._ask(verb)

    def _ask(self, verb: str) -> Future[wire.HostFacts]:
        question = Question(self._messenger) if self.lost else ask_daemon(self._messenger, self.id, verb)
        self._questions.add(question)
        on_done(question, partial(self._questions.discard, question))
        if self.lost:
            self._on_lost(self.lost, True)
        return then(question, partial(wire.decode_as, type=wire.HostFacts))

    def _on_lost(self, exit_reason: wire.ExitReason, whole_host: bool) -> None:
        self.lost = exit_reason
        for question in list(self._questions):
            question.close()
            question.fail(RuntimeError(f"The worker {self.url} on {self.hostname} {exit_reason.text}"))
