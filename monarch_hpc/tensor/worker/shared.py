"""What the streams and actors of one process share: torch's flags, and the places where they pass tensors."""

from __future__ import annotations

import os
import threading
from queue import SimpleQueue
from typing import Any

import torch

from monarch_hpc.extension.system import forget_torch_settings
from monarch_hpc.tensor.base.flags import FLAGS


class Handoff:
    """One value from one thread to another, whose CUDA stream then waits for the giver's."""

    def __init__(self) -> None:
        self._box: SimpleQueue[tuple[Any, Any]] = SimpleQueue()

    def give(self, value: Any) -> None:
        self._box.put((value, torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None))

    def take(self) -> Any:
        value, event = self._box.get()
        if event:
            event.wait()
        return value


class Slot:
    """Where a stream and an actor of this proc meet, to pass tensors there and back."""

    def __init__(self) -> None:
        self.out, self.back = Handoff(), Handoff()


class _ProcessState:
    def __init__(self) -> None:
        self.slots: dict[tuple[str, int, int], Slot] = {}  # By engine, rank and ticket.
        self.flags: dict[str, Any] = {}  # Those that engines have set.
        # Each is for a stream that changes something for a moment. Making a group may wait for other ranks, so
        # nothing else may need its lock.
        self.nccl_lock, self.attention_lock, self.generator_lock = threading.Lock(), threading.Lock(), threading.Lock()


state = _ProcessState()


def slot_for(engine_id: str, rank: int, ticket: int) -> Slot:
    return state.slots.setdefault((engine_id, rank, ticket), Slot())


def start_flags(values: dict[str, Any]) -> None:
    """Apply an engine's first changes, in place of what the script had set when it spawned the proc or since."""
    forget_torch_settings(torch)
    apply_flags({**{name: FLAGS[name].default for name in state.flags}, **values})


def apply_flags(values: dict[str, Any]) -> None:
    for name, value in values.items():
        FLAGS[name].set(value)
        state.flags[name] = value
    if torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, cuBLAS refuses to run in this mode.


def apply_thread_flags() -> None:
    if "flush_denormal" in state.flags:
        torch.set_flush_denormal(state.flags["flush_denormal"])
