"""Properties of the protocols, which have no socket or clock of their own."""

import contextlib
import random
from collections import deque

import pytest
from fuzzing import bounded, seeded
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc.runtime.protocol import link, wire
from monarch_hpc.runtime.protocol.dedup import Dedup
from monarch_hpc.runtime.protocol.ordering import Counters, Reorder, offsets_of

pytestmark = pytest.mark.quick


@given(st.permutations(range(12)), st.lists(st.integers(0, 11)))
def test_reorder_restores_the_order_and_drops_repeats(arrivals, repeats):
    order = Reorder()
    assert [one for seq in [*arrivals[:6], *repeats, *arrivals[6:]] for one in order.accept(seq, seq)] == [*range(12)]


@given(st.lists(st.sets(st.integers(0, 15), min_size=1)))
def test_runs_give_each_rank_its_own_count(sends):
    counters = Counters()
    for ranks in sends:
        counters.advance(counters.of(ranks))
        counters.runs()
    assert offsets_of(range(16), counters.runs()) == [sum(rank in ranks for ranks in sends) for rank in range(16)]


@given(st.permutations([(route, n) for route in ("shortcut", "copy") for n in range(8)]), st.sets(st.integers(0, 7)))
def test_a_frame_and_its_copy_are_taken_once(arrivals, lost):
    twins = Dedup()
    is_new = {"shortcut": lambda number: number not in lost and twins.by_shortcut(number), "copy": twins.as_copy}
    assert sorted(number for route, number in arrivals if is_new[route](number)) == [*range(8)]
    assert not twins.ahead


@pytest.mark.parametrize("seed", range(40))
def test_a_link_delivers_once_and_in_order_over_a_lossy_connection(seed, monkeypatch):
    monkeypatch.setattr(link, "CHUNK", 5)
    dice = random.Random(seed)
    wires, sent, got = [deque(), deque()], [[], []], [[], []]
    ends = [
        link.Link(lambda frame, i=i: wires[i].append(wire.encode(frame)), lambda *message, i=i: got[i].append(message))
        for i in (0, 1)
    ]

    def carry(side):
        ends[1 - side].receive(wire.decode(wires[side].popleft()))

    for _ in range(400):
        side, roll = dice.randrange(2), dice.random()
        if roll < 0.2:
            sent[side].append((str(len(sent[side])), dice.randbytes(dice.randrange(12))))
            ends[side].send(*sent[side][-1])
        elif roll < 0.25:
            wires[side].clear()
        elif roll < 0.3:
            ends[side].beat()
        elif wires[side]:
            carry(side)
    for _ in range(3):
        for end in ends:
            end.beat()
        for _ in range(10_000):
            for side in (0, 1):
                if wires[side]:
                    carry(side)
    assert got == sent[::-1]
    assert not any([*wires, *(end.unacked for end in ends)])


FRAMES = [
    wire.encode(wire.Data(1, 2, 3, "name", b"body", False)),
    wire.encode(wire.Hello(wire.VERSION, ["host"], True, wire.Timeouts())),
    wire.encode(wire.Call("mesh", 1, "sender", 2, b"view", "method", b"body", 3, "actor")),
]


fields = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@seeded
@given(st.sampled_from(wire.Message.__subclasses__()), st.lists(fields, max_size=6))
@bounded
def test_any_fields_make_their_message_or_are_malformed(kind, values):
    with contextlib.suppress(*wire.Malformed):
        assert type(wire.decode(wire.encode([kind.__name__, *values]))) is kind


@seeded
@given(st.sampled_from(FRAMES), st.integers(0, 40), st.integers(0, 8), st.binary(max_size=8))
@bounded
def test_a_damaged_frame_is_a_message_or_malformed(frame, at, dropped, junk):
    damaged = frame[:at] + junk + frame[at + dropped :]
    with contextlib.suppress(*wire.Malformed):
        assert isinstance(wire.decode(damaged), wire.Message)


@pytest.mark.parametrize("frame", [b"", b"\xdd\xff\xff\xff\xff", b"\x91" * 100_000, b"\xc6\xff\xff\xff\xff"])
def test_a_frame_cannot_claim_memory_or_depth(frame):
    with pytest.raises(wire.Malformed):
        wire.decode(frame)


@pytest.mark.parametrize("frame", [b"\x91\xa1\x80", b"\x93\xa3Bye" + b"\x91" * 100_000])
def test_bad_text_and_deep_surplus_fields_are_malformed(frame):
    with pytest.raises(wire.Malformed):
        wire.decode(frame)
