"""Tells a broken host from failing tasks, and runs no task twice to find out.

A host is *paused* when more tasks fail on it in a row than the best other host makes likely. It then gets one task at a
time, after ever longer pauses. It is broken if those keep failing while tasks of their kind succeed elsewhere. If all
hosts fail, the tasks are to blame.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from monarch_hpc.extension.dealing import Dealer, DealtHost, DealtTask, Pace, TaskNeeds
from monarch_hpc.pool.messages import FAILURES_IN_A_ROW

STRIKES = 3
_LONGEST_PAUSE = 16
_USUAL_RATE, _UNLIKELY = 0.2, 0.01  # Of failures, on a host that has shown nothing yet; and of a run of them.
H = TypeVar("H", bound=DealtHost)


@dataclass
class _Record:
    needs: TaskNeeds
    failures: int = 0
    trials: int = 0
    strikes: int = 0
    successes: int = 0  # Elsewhere, when it was last paused.
    paused_until: float = 0  # Infinite while it is on trial.


class Health(Generic[H]):
    def __init__(self, dealer: Dealer[Any, H]) -> None:
        self._dealer = dealer
        self._records: dict[H, _Record] = {}
        self._ended: Counter[H] = Counter()
        self._failed: Counter[H] = Counter()
        self._successes: weakref.WeakKeyDictionary[Pace, int] = weakref.WeakKeyDictionary()

    def is_suspect(self, host: H) -> bool:
        return host in self._records and self._records[host].paused_until > 0

    def _is_unlikely(self, host: H, failures: int) -> bool:
        rates = (
            (self._failed[one] + _USUAL_RATE) / (self._ended[one] + 1) for one in self._dealer.hosts if one is not host
        )
        return failures >= FAILURES_IN_A_ROW and min(rates, default=1) ** failures < _UNLIKELY

    def on_success(self, host: H, task: DealtTask, count: int = 1) -> None:
        self._ended[host] += count
        if self._records:
            self._successes[task.pace] = self._successes.get(task.pace, 0) + 1
            self._acquit(host)

    def on_failure(self, host: H, task: DealtTask, now: float) -> bool:
        """Say whether the host is broken."""
        record = self._records.setdefault(host, _Record(task.needs))
        record.needs, record.failures = task.needs, record.failures + 1
        successes = self._successes.get(task.pace, 0)
        self._ended[host] += 1
        self._failed[host] += 1
        if record.paused_until == math.inf:
            record.trials += 1
            record.strikes += successes > record.successes
        if record.paused_until == math.inf or (not record.paused_until and self._is_unlikely(host, record.failures)):
            record.successes, record.paused_until = successes, now + min(2**record.trials, _LONGEST_PAUSE)
            self._dealer.limit(host, 0)
            self.review(now)
        return record.strikes >= STRIKES

    def forget(self, host: H) -> None:
        for known in (self._records, self._ended, self._failed):
            known.pop(host, None)

    def review(self, now: float) -> None:
        """End the pauses that are over, or that would leave the tasks no host."""
        suspects = {host: record for host, record in self._records.items() if self.is_suspect(host)}
        others = [host for host in self._dealer.hosts if host.most_deals and host not in suspects] if suspects else []
        for host, record in suspects.items():
            if not any(other.seats(record.needs, now) for other in others):
                self._acquit(host)
            elif now >= record.paused_until and not host.deals:
                record.paused_until = math.inf
                self._dealer.limit(host, 1)

    def _acquit(self, host: H) -> None:
        if self.is_suspect(host):
            self._dealer.limit(host, None)
        self._records.pop(host, None)
