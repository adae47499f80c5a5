"""Casts: how the ranks of a view fall on hosts, how daemons share out the relaying, and how answers merge."""

from __future__ import annotations

from functools import lru_cache

from monarch_hpc.runtime.protocol import wire
from monarch_hpc.shape import Point, Shape, Slice

FAN_OUT = 32
Part = tuple[list[int], int, bytes]


def encode_view(shape: Shape) -> bytes:
    return wire.encode((shape.labels, shape.ndslice.offset, shape.ndslice.sizes, shape.ndslice.strides))


@lru_cache(maxsize=256)
def decode_view(view: bytes) -> Shape:
    labels, offset, sizes, strides = wire.decode_as(view)
    return Shape(labels, Slice(offset=offset, sizes=sizes, strides=strides))


def point_in(view: bytes, rank: int) -> Point:
    """Return where a rank of the group lies in a view."""
    shape = decode_view(view)
    return Point(shape.ndslice.index(rank), shape.extent)


@lru_cache(maxsize=64)
def ranks_by_host(view: bytes, per_host: int) -> dict[int, list[int]]:
    """Map the index of each host in the view to its ranks."""
    hosts: dict[int, list[int]] = {}
    for rank in decode_view(view).ndslice:
        hosts.setdefault(rank // per_host, []).append(rank)
    return hosts


def split(hosts: list[int]) -> list[list[int]]:
    """Deal hosts into at most FAN_OUT branches. The first host of each relays to the others."""
    size = -(-len(hosts) // FAN_OUT) or 1
    return [hosts[start : start + size] for start in range(0, len(hosts), size)]


class Merge:
    """The answers to one cast from one branch. Equal answers travel once."""

    def __init__(self, expected: int) -> None:
        self.expected = expected
        self._held: dict[tuple[int, bytes], list[int]] = {}

    def add(self, parts: list[Part]) -> bool:
        """Hold answers, and say whether to pass them on now: when they are complete, or one is an error."""
        for ranks, status, body in parts:
            self._held.setdefault((status, body), []).extend(ranks)
            self.expected -= len(ranks)
        return self.expected <= 0 or any(status not in (wire.OK, wire.ELSEWHERE) for _, status, _ in parts)

    def take(self) -> list[Part]:
        held, self._held = self._held, {}
        return [(ranks, status, body) for (status, body), ranks in held.items()]
