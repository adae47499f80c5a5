"""A proc asks the controller for a part of the script that no message has brought."""

from __future__ import annotations

import threading
from queue import SimpleQueue
from typing import Any

from monarch_hpc.runtime.calls import codec
from monarch_hpc.runtime.calls.messenger import NODE, handles
from monarch_hpc.runtime.calls.pending import Question
from monarch_hpc.runtime.pickling import main_module, namespaces
from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import guarded

_PATIENCE = 60  # With another program's controller. A proc does not outlive its own.
_asked: SimpleQueue[wire.Lookup] = SimpleQueue()
handles(wire.Lookup)(_asked.put)


def start() -> None:
    """Call this once the node has started."""
    namespaces.process.address, namespaces.process.fetch = NODE.address, main_module.fetching(_ask)
    if NODE.name == wire.CONTROLLER:  # Now, since no thread can start while the interpreter exits.
        threading.Thread(target=_serve, name="monarch-lookups", daemon=True).start()


def _ask(address: str, module: str, name: str) -> Any:
    question = Question(f"the controller to send {name} from its script.")
    try:
        NODE.post(address, wire.Lookup(module, name, NODE.address, question.port))
        body = question._result(None if address == NODE.controller else _PATIENCE)
    except (RuntimeError, TimeoutError) as error:
        return f"{name} has not come to this proc, which cannot ask for it now: {error}"
    finally:
        question.close()
    return codec.loads(body)


def _serve() -> None:
    while True:
        guarded(_answer_next)


def _answer_next() -> None:
    lookup = _asked.get()
    body = main_module.answer(lookup.module, lookup.name, codec.dumps)
    NODE.post(lookup.sender, wire.Reply(lookup.port, 0, wire.OK, body))
