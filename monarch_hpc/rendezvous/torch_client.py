"""Torch's side of a rendezvous, in a rank. It needs private names, and works with any version that has them."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

MODULE = "torch.distributed.rendezvous"
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # With this, rank 0 starts no store, and is a client like the rest.


def allow_other_ports(served_port: int) -> None:
    """Let rank 0 start torch's own store at a port that a script has chosen. All ranks would wait for one there."""
    rendezvous: Any = importlib.import_module(MODULE)  # This waits, if another thread is importing it.
    create = vars(rendezvous).setdefault("_monarch_create", rendezvous._create_c10d_store)

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if port == served_port or os.environ.get(AGENT_STORE) != "True":
            return create(hostname, port, *args, **kwargs)
        os.environ[AGENT_STORE] = "False"
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            os.environ[AGENT_STORE] = "True"

    rendezvous._create_c10d_store = create_store


def process_groups() -> list[tuple[str, str, int]]:
    """Return each group's name and backend, and how many collectives this rank has entered in it, on any thread."""
    found = []
    with contextlib.suppress(KeyError, AttributeError):
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        for group, (backend, _) in list(world.pg_map.items()):
            with contextlib.suppress(KeyError, RuntimeError):  # It is being destroyed, or its backend does not count.
                found.append((world.pg_names[group], str(backend), group._get_sequence_number_for_group()))
    return found
