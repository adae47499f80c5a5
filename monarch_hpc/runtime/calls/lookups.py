"""A proc asks the controller for a part of the script that no message has brought."""

from __future__ import annotations

from functools import partial
from typing import Any

from monarch_hpc.runtime.base.future import wait
from monarch_hpc.runtime.calls.pending import Question
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.pickling import main_module, namespaces
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import JobThread

_PATIENCE = 60  # With another program's controller. A proc does not outlive its own.


class Lookups:
    """Both ends: the questions of a proc, and the thread on which a controller answers."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger, self._thread = messenger, JobThread("monarch-lookups")

    def on_lookup(self, lookup: wire.Lookup) -> None:
        self._thread.jobs.put(partial(self._answer, lookup))

    def start(self) -> None:
        """Call this once the messenger has started."""
        namespaces.process.address, namespaces.process.fetch = self._messenger.address, main_module.fetching(self._ask)
        if self._messenger.is_controller:
            self._thread.start()

    def _ask(self, address: str, module: str, name: str) -> Any:
        question = Question(self._messenger, f"the controller to send {name} from its script.")
        try:
            self._messenger.post(address, wire.Lookup(module, name, self._messenger.address, question.port))
            body = wait(question, None if address == self._messenger.controller else _PATIENCE)
        except (RuntimeError, TimeoutError) as error:
            return f"{name} has not come to this proc, which cannot ask for it now: {error}"
        finally:
            question.close()
        return codec.loads(body)

    def _answer(self, lookup: wire.Lookup) -> None:
        body = main_module.answer(lookup.module, lookup.name, partial(codec.dumps, self._messenger))
        self._messenger.post(lookup.sender, wire.Reply(lookup.port, 0, wire.OK, body))
