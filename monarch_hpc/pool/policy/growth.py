"""How many hosts a pool should have, which of them it can spare, and which tasks none of them could run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from monarch_hpc.components.options import format_time
from monarch_hpc.extension.dealing import Dealer, DealtHost, Size, TaskNeeds

FAILED_ROUNDS = 3
_LONGEST_PAUSE = 120
H = TypeVar("H", bound=DealtHost)


class HostOffer(NamedTuple):
    """Hosts of one size, and the seconds for which they can be had."""

    size: Size
    seconds: float
    hosts: int = 1

    def seats(self, needs: TaskNeeds) -> int:
        """Return the ranks that fit on each."""
        return self.size.seats(needs) if needs.seconds <= max(self.seconds, 0) else 0


def shortfall(needs: TaskNeeds, offers: Sequence[HostOffer]) -> str:
    """Say what a task needs that all these hosts together lack; nothing if it fits."""
    if (seats := sum(offer.seats(needs) * offer.hosts for offer in offers)) >= needs.ranks:
        return ""
    if seats:
        return f"{needs.ranks} ranks, but all the hosts together have room for {seats}"
    for wanted, unit, most in (
        (needs.cpus, "CPUs", max(offer.size.cpus for offer in offers)),
        (needs.gpus, "GPUs", max(offer.size.gpus for offer in offers)),
        (needs.mem, "MiB of memory", max(offer.size.mem for offer in offers)),
    ):
        if wanted > most:
            return f"{wanted:.10g} {unit}, but no host has more than {most:.10g}"
    if (longest := max((offer.seconds for offer in offers if offer.size.seats(needs)), default=None)) is None:
        return "CPUs, GPUs and memory that no one host has together"
    return f"{format_time(needs.seconds)} of time, but no host has more than {format_time(max(math.floor(longest), 0))}"


@dataclass
class Limits:
    least: int = 0
    most: int = 1
    idle_seconds: float = 60


def plan(
    dealer: Dealer[Any, H], idle_since: dict[H, float], offer: HostOffer, limits: Limits, now: float
) -> tuple[list[H], int]:
    """Return the hosts to release, and how many jobs to have after that, queued ones included.

    Call it after a deal, when no waiting task has room.

    Args:
        idle_since: For each host that a job has brought, when it last had a task, or joined.
        offer: What one more job would bring.
    """
    backlog, free_deals, missing = list(dealer.backlog()), dealer.most - dealer.deals, 0.0
    for needs, count in backlog:
        count, free_deals = min(count, free_deals), max(free_deals - count, 0)
        if seats := offer.seats(needs):
            room = sum(host.room(needs, now) for host in dealer.hosts)
            missing += max(count * needs.ranks - room, 0) / seats

    def is_of_use(host: H) -> bool:
        return any(host.seats(needs, now) for needs, _ in backlog)

    spare: list[H] = []
    for host, since in idle_since.items():
        if not host.deals and not is_of_use(host):
            is_in_the_way = missing and len(idle_since) - len(spare) + math.ceil(missing) > limits.most
            is_idle = now - since >= limits.idle_seconds and len(idle_since) - len(spare) > limits.least
            if host.is_closed or is_in_the_way or is_idle:
                spare.append(host)
    wanted = len(idle_since) - len(spare) + math.ceil(missing - 1e-9)
    return spare, max(limits.least, min(wanted, limits.most))


@dataclass
class Backoff:
    """Counts failed jobs in *rounds*: those that were submitted before the last failure add nothing to it."""

    rounds: int = 0
    failed_at: float = -math.inf
    first_error: str = ""
    nodes: set[str] = field(default_factory=set)  # Those to keep away from.

    def on_failure(self, submitted_at: float, error: str, nodes: Iterable[str], now: float) -> None:
        self.first_error = self.first_error or error
        self.nodes.update(nodes)
        if submitted_at >= self.failed_at:
            self.rounds, self.failed_at = self.rounds + 1, now

    def on_success(self) -> None:
        self.rounds, self.first_error = 0, ""

    def may_submit(self, now: float) -> bool:
        return not self.rounds or now >= self.failed_at + min(2 ** (self.rounds - 1), _LONGEST_PAUSE)

    @property
    def is_hopeless(self) -> bool:
        return self.rounds >= FAILED_ROUNDS
