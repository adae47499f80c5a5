"""A proc asks the controller for a part of the script that no message has brought."""

from __future__ import annotations

import threading
from functools import partial
from queue import SimpleQueue
from typing import Any

from monarch_hpc.runtime.base.future import wait
from monarch_hpc.runtime.calls.pending import Question
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.pickling import main_module, namespaces
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import guarded

_PATIENCE = 60  # With another program's controller. A proc does not outlive its own.


class Lookups:
    """Both ends: the questions of a proc, and the thread on which a controller answers."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._asked: SimpleQueue[wire.Lookup] = SimpleQueue()

    def on_lookup(self, lookup: wire.Lookup) -> None:
        self._asked.put(lookup)

    def start(self) -> None:
        """Call this once the messenger has started."""
        namespaces.process.address, namespaces.process.fetch = self._messenger.address, main_module.fetching(self._ask)
        if self._messenger.is_controller:  # Now, since no thread can start while the interpreter exits.
            threading.Thread(target=self._serve, name="monarch-lookups", daemon=True).start()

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

    def _serve(self) -> None:
        while True:
            guarded(self._answer_next)

    def _answer_next(self) -> None:
        lookup = self._asked.get()
        body = main_module.answer(lookup.module, lookup.name, partial(codec.dumps, self._messenger))
        self._messenger.post(lookup.sender, wire.Reply(lookup.port, 0, wire.OK, body))
