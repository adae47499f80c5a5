"""The script's normal end: the work that it has sent runs, and then all that it owns stops.

The controller asks every process, again and again, what it is still doing and how much it has sent. The program has
*settled* once two rounds in a row find no work and the same count, since a message on its way would show in either.
The news of a failure can be slower than those rounds, so the controller also sees to it that each owner has heard.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from monarch_hpc import config
from monarch_hpc.runtime.base.future import Future, gather, wait, wait_all
from monarch_hpc.runtime.calls import exiting
from monarch_hpc.runtime.calls.membership import Membership
from monarch_hpc.runtime.calls.pending import Question
from monarch_hpc.runtime.calls.reports import format_ranks
from monarch_hpc.runtime.calls.senders import Senders
from monarch_hpc.runtime.calls.supervision import OwnedActors, Owner
from monarch_hpc.runtime.controller import faults
from monarch_hpc.runtime.protocol import wire

_NAME_AFTER, _NAME_SILENCE_AFTER = 2, 10
_CANCEL_AFTER = 1  # How long all must have waited for each other before idle endpoints make way.
_ROUND, _LONGEST_PAUSE = 0.1, 0.25
_KINDS_SHOWN = 5
_SILENT = "a proc that is starting or holds the GIL"


class ScriptEnd:
    """All its waits share one deadline, from its making."""

    def __init__(self, senders: Senders) -> None:
        self._senders, self._messenger = senders, senders.messenger
        self._deadline = time.monotonic() + config.seconds("exit_timeout")
        self._memberships: dict[str, Membership] = {}
        self._questions: dict[str, Question] = {}
        self._sent: dict[str, int] = {}
        self._failures: defaultdict[str, list[wire.ActorEnded]] = defaultdict(list)  # To pass on, by owner.
        self._news_due: dict[tuple[str, int], float] = {}
        self._was_quiet, self._stage = False, wire.DRAINING
        self._ended_before: set[tuple[str, int]] = set()
        self.work: list[wire.Work] = []

    def _processes(self) -> dict[str, int]:
        """Return the rank of each live process, by its address."""
        processes = {}
        for membership in self._memberships.values():
            ranks = range(len(membership.group.hosts) * membership.group.per_host)
            processes.update({membership.group.address(rank): rank for rank in ranks if rank not in membership.ended})
        return {**processes, self._messenger.address: 0}

    def _ask_all(self, stage: int) -> bool:
        """Set `work`, and say whether anything else has changed since the last round."""
        processes, changed, work = self._processes(), False, []
        for address in processes:
            if address in self._questions:
                changed = True  # Its answer will be to an old question.
            else:
                question = self._questions[address] = Question(self._messenger)
                failures = self._failures.pop(address, [])
                self._messenger.post(address, wire.Settle(self._messenger.address, question.port, stage, failures))
                changed |= bool(failures)
        wait_all([self._questions[address] for address in processes], _ROUND)
        for address, rank in processes.items():
            if not self._questions[address].done():
                work.append(wire.Work(_SILENT, rank))
                continue
            state = wire.decode_as(wait(self._questions.pop(address)), type=wire.Unsettled)
            changed |= self._sent.get(address) != state.sent or bool(state.failures)
            self._sent[address] = state.sent
            work += state.work
            for failure in state.failures:
                self._failures[wire.owner_of(failure.mesh)].append(failure)
            for group, ended in state.groups:
                if group.id not in self._memberships:
                    membership = self._memberships[group.id] = self._senders.membership_of(group)
                    membership.watch(range(len(group.hosts) * group.per_host))
                    changed = True
                work += [wire.Work("the news of a dead proc", lost) for lost in self._unheard(group.id, set(ended))]
        self.work = work
        return changed

    def _unheard(self, group: str, heard: set[int]) -> list[int]:
        """Return the dead ranks that their owner is about to hear of. It may still reach a host that we cannot."""
        now, ended = time.monotonic(), self._memberships[group].ended.copy()
        ranks = [rank for rank, one in ended.items() if not (one.orderly or rank in heard)]
        due = now + config.seconds("host_timeout")
        return [rank for rank in ranks if now < self._news_due.setdefault((group, rank), due)]

    def settle(self, should_stop: Callable[[], object]) -> bool:
        """Wait for all work, and say whether that ended in time."""
        began = active = time.monotonic()
        is_named = was_free = False
        while not should_stop() and self._messenger.is_daemon_alive():  # Without that, nobody would answer.
            changed = self._ask_all(self._stage)
            if self._was_quiet and not changed and not self.work:
                break
            kinds, now = {one.kind for one in self.work}, time.monotonic()
            if changed or wire.WORK in kinds or (wire.LOOP in kinds and self._stage > wire.DRAINING):
                active = now
            # Work may need a loop, such as one that serves it, so loops end last.
            is_free = not changed and kinds <= {wire.LOOP}
            if now > active + _CANCEL_AFTER:
                self._stage = wire.UNBLOCKING if self._stage else wire.ENDING_LOOPS
            elif self._stage or (was_free and is_free):
                self._stage = wire.ENDING_LOOPS
            self._was_quiet, was_free = not self.work, is_free
            if self.work and now > self._deadline:
                return False
            is_named = is_named or self._name_work(now - began)
            time.sleep(min((now - began) / 4, _LONGEST_PAUSE) if self.work else 0)
        return True

    def stop(self, owner: Owner, reason: str) -> bool:
        """Stop all that the controller owns, and say whether that ended in time."""
        self._ended_before = set(self._exit_reasons())
        self._deadline = max(self._deadline, time.monotonic() + config.seconds("mesh_terminate_timeout"))
        # A `__cleanup__` may call the actors that have none.
        if first := [one for one in owner.children if isinstance(one, OwnedActors) and one.sender.spec.has_cleanup]:
            self._ask_all(wire.STOPPING)
            if not self._wait(gather(actors.stop(reason, math.inf) for actors in first), list):
                return False
        return self._wait(owner.stop_children(reason, math.inf), exiting.unfinished_threads)

    def _wait(self, stopped: Future[Any], threads: Callable[[], list[threading.Thread]]) -> bool:
        began, is_named = time.monotonic(), False
        while not wait_all([stopped], _LONGEST_PAUSE) or threads():
            if stopped.done() and (left := threads()):
                left[0].join(_LONGEST_PAUSE)
            self._ask_all(wire.STOPPING)
            if time.monotonic() > self._deadline:
                return stopped.done() and not threads()
            is_named = is_named or self._name_work(time.monotonic() - began)
        return True

    def _exit_reasons(self) -> dict[tuple[str, int], wire.ExitReason]:
        return {
            (id, rank): one
            for id, membership in self._memberships.items()
            for rank, one in list(membership.ended.items())
        }

    def mishaps(self) -> list[str]:
        """Name the procs that died during `stop`, and so may have left work undone."""
        return [
            f"rank {rank}, on {exit_reason.hostname}, " + (exit_reason.mishap or f"was lost: {exit_reason.text}")
            for (id, rank), exit_reason in self._exit_reasons().items()
            if (id, rank) not in self._ended_before and (exit_reason.mishap or not exit_reason.orderly)
        ]

    def _name_work(self, waited: float) -> bool:
        is_known = any(one.what != _SILENT for one in self.work)
        if not self.work or waited < (_NAME_AFTER if is_known else _NAME_SILENCE_AFTER):
            return False
        faults.say(
            f"monarch: the script has ended, and waits for {self.describe()}. "
            f"The limit is {config.current['exit_timeout']} (exit_timeout), and Ctrl-C ends the wait."
        )
        return True

    def describe(self) -> str:
        ranks = defaultdict(set)
        for one in self.work:
            ranks[one.what].add(one.rank)
        parts = [what if -1 in where else f"{what} on {format_ranks(where)}" for what, where in ranks.items()]
        return "; ".join(parts[:_KINDS_SHOWN] + ["more"] * (len(parts) > _KINDS_SHOWN)) or "its procs"
