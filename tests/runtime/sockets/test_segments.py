"""Shared memory that a reader keeps mapped, and its sender refills."""

import os
import random

import numpy as np
import pytest
import torch
from kit import Probe, probes, wait_for
from shell import eventually

from monarch_hpc.actor import Channel, endpoint

pytestmark = [pytest.mark.leak_check, pytest.mark.preload_torch]

MAKERS = {
    "tensor": lambda size, mark: torch.full((size,), mark, dtype=torch.uint8),
    "array": lambda size, mark: np.full(size, mark, np.uint8),
    "bytes": lambda size, mark: bytes([mark]) * size,
    "bytearray": lambda size, mark: bytearray([mark]) * size,
    "parts": lambda size, mark: [torch.full((size // 50 + 1,), mark, dtype=torch.uint8) for _ in range(50)],
}


def marks(value):
    parts = value if isinstance(value, list) else [value]
    arrays = [part.numpy() if torch.is_tensor(part) else np.frombuffer(part, np.uint8) for part in parts]
    return {int(extreme(array)) for array in arrays for extreme in (np.min, np.max)}


class Keeper(Probe):
    def __init__(self):
        self.kept = []

    @endpoint
    def take(self, value, keep, scribble):
        seen = marks(value)
        if scribble and isinstance(value, torch.Tensor | np.ndarray):
            value[len(value) // 2 :] = 0
        elif keep:
            self.kept.append((seen, value))
        return seen, all(before == marks(kept) for before, kept in self.kept), value


@pytest.mark.parametrize("seed", range(2))
def test_no_message_changes_another_whatever_is_kept_written_or_in_flight(seed):
    dice, keepers = random.Random(seed), probes(Keeper, gpus=2)
    waiting, kept = [], []
    for mark in range(1, 150):
        size = int(2 ** dice.uniform(13, 23.5))
        sent, scribble = dice.choice(list(MAKERS.values()))(size, mark), dice.random() < 0.15
        target = dice.choice([keepers.slice(gpus=0)] * 4 + [keepers])
        waiting.append((mark, scribble, target.take.call(sent, dice.random() < 0.1, scribble)))
        while waiting and dice.random() < 0.6:
            mark, scribble, future = waiting.pop(dice.randrange(len(waiting)))
            for seen, is_intact, back in future.get().values():
                assert (seen, is_intact) == ({mark}, True)
                kept += [(mark, back)] * (not scribble and dice.random() < 0.3)
    assert len(kept) > 10
    assert all(marks(back) == {mark} for mark, back in kept)


def test_a_write_in_place_does_not_show_in_the_next_message():
    probe = probes()
    for mark in range(1, 5):
        assert probe.run.call_one(lambda got: marks(got.add_(1)), MAKERS["tensor"](5 << 20, mark)).get() == {mark + 1}


def test_a_forked_child_keeps_what_its_parent_has_let_go(tmp_path):
    def fork(tensor):
        if not (pid := os.fork()):
            wait_for(tmp_path / "go")
            os._exit(max(marks(tensor)))
        return pid

    probe = probes()
    probe.run.call_one(len, MAKERS["tensor"](5 << 20, 1)).get()
    pid = probe.run.call_one(fork, MAKERS["tensor"](5 << 20, 2)).get()
    for _ in range(4):
        probe.run.call_one(len, MAKERS["tensor"](5 << 20, 3)).get()
    (tmp_path / "go").touch()
    assert probe.run.call_one(lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).get() == 2


def test_the_memory_goes_once_it_is_idle_and_later_messages_arrive():
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return "monarch-bulk" in maps.read()

    probe = probes()
    for mark in (1, 2):
        assert probe.run.call_one(marks, MAKERS["array"](400_000, mark)).get() == {mark}
    assert probe.run.call_one(is_mapped).get()
    eventually(lambda: not probe.run.call_one(is_mapped).get())
    assert probe.run.call_one(marks, MAKERS["array"](400_000, 3)).get() == {3}


def test_a_flood_on_a_channel_keeps_its_order():
    def flood(port):
        for mark in range(250):
            port.send(MAKERS["array"](1000 * (1 + mark * 37 % 300), mark))

    port, receiver = Channel.open()
    probes().run.call_one(flood, port).get()
    assert [marks(receiver.recv().get()) for _ in range(250)] == [{mark} for mark in range(250)]


def test_arrays_and_small_tensors_arrive_as_pickle_would_give_them():
    probe, square = probes(), np.arange(40_000.0).reshape(200, 200)
    frozen = square.copy()
    frozen.flags.writeable = False
    arrays = [square, square.T, square[::2], square[:0], square[0, 0, ...], square > 5, square.astype(">f4"), frozen]
    arrays += [square.astype(kind) for kind in ("e", "D", "M8[s]", "U3", "O", "i4,f8")]
    for sent in arrays * 2:
        back = probe.run.call_one(lambda got: got, sent).get()
        assert (back.dtype, back.shape, back.flags.writeable) == (sent.dtype, sent.shape, sent is not frozen)
        assert np.array_equal(back, sent)
    for _ in range(3):
        assert probe.run.call_one(lambda got: len(got.resize_(1 << 20)), torch.ones(100_000)).get() == 1 << 20
