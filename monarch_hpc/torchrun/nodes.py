"""The nodes of a run: those that have ranks, and the spares."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from monarch_hpc.actor import ActorError, HostMesh, ProcMesh, SupervisionError
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import allocation
from monarch_hpc.launch.store.status import say
from monarch_hpc.torchrun.agent.actor import NodeFacts, RankAgent
from monarch_hpc.torchrun.messages import RunSetup

_SWEEP_SECONDS = 1.5  # For a node's daemon to end what a dead agent has left.


def _cause(error: SupervisionError) -> str:
    """Return it without the first line, which names actors that the user knows nothing of."""
    return str(error).split("\n", 1)[-1].strip()


class AgentLost(Exception):
    def __init__(self, node: Node, why: str) -> None:
        super().__init__(why)
        self.node = node


class Node:
    procs: ProcMesh

    def __init__(self, host: HostMesh) -> None:
        self._host = host
        self.facts = NodeFacts(allocation.hostnames(host)[0], 0, 0, False)
        self.lost = ""  # What has become of its agent, if that is gone.
        self.is_unfit = False  # Its agent lives, but cannot clear it of an attempt's processes.

    @property
    def is_dead(self) -> bool:
        return self.is_unfit or allocation.are_lost(self._host)

    async def start(self, setup: RunSetup, place: int, count: int) -> None:
        try:
            self.procs, self.lost = self._host.spawn_procs(name="agent"), ""
            self._agent = self.procs.spawn("agent", RankAgent)
        except SupervisionError as error:
            self.lost = _cause(error)
            return
        self.facts = await self.ask("prepare", setup, place, count)

    async def ask(self, endpoint: str, *args: Any) -> Any:
        """Call the agent. A mistake of the user's comes back as it was raised."""
        try:
            return await getattr(self._agent, endpoint).call_one(*args)
        except SupervisionError as error:
            self.lost = self.lost or _cause(error)
            raise AgentLost(self, self.lost) from None
        except ActorError as error:
            if isinstance(error.exception, UsageError | OSError):
                raise error.exception from None
            raise


class NodeSet:
    """`active` has the ranks, in its order. A spare takes a dead node's place there, so the others keep their ranks."""

    def __init__(self, hosts: Sequence[HostMesh], least: int, most: int, setup: RunSetup) -> None:
        nodes, self._setup, self.least = list(map(Node, hosts)), setup, least
        self.active, self._spares = nodes[:most], nodes[most:]
        self._waiting: dict[Node, asyncio.Task[None]] = {}  # The start of each spare.

    @property
    def can_lose_one(self) -> bool:
        return len(self.active) + len(self._spares) > self.least

    async def start(self) -> None:
        count = len(self.active)
        for place, spare in enumerate(self._spares):  # No rank waits for a spare.
            self._waiting[spare] = asyncio.create_task(self._start(spare, (count - 1 - place) % count))
        await asyncio.gather(*(self._start(node, place) for place, node in enumerate(self.active)))
        for node in self.active:
            if node.lost:
                say(f"the node {node.facts.hostname} has failed at the start. {node.lost}")

    async def _start(self, node: Node, place: int) -> None:
        with contextlib.suppress(AgentLost):
            await node.start(self._setup, place, len(self.active))

    async def _is_fit(self, node: Node, place: int) -> bool:
        """Give a node whose agent alone has died a new one."""
        if node.lost and not node.is_dead:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self._start(node, place)
        return not (node.lost or node.is_dead)

    async def _take_spare(self, place: int) -> Node | None:
        while self._spares:
            spare = self._spares.pop(0)
            try:
                await self._waiting.pop(spare)
            except (UsageError, OSError) as error:
                say(f"the spare {spare.facts.hostname} is of no use. {error}")
                continue
            if not spare.lost:
                with contextlib.suppress(AgentLost):  # It may have died just now, with the node that it is to replace.
                    await spare.ask("ping")
            if await self._is_fit(spare, place):
                return spare
            say(f"the spare {spare.facts.hostname} is lost too.")
        return None

    async def revive(self) -> list[bool]:
        """Say of each active node whether it is fit. A node that is going down may lose its agent first."""
        return await asyncio.gather(*(self._is_fit(node, place) for place, node in enumerate(self.active)))

    async def mend(self) -> bool:
        """Replace the nodes that have died, or drop them. Say whether enough are left."""
        fit = await self.revive()
        kept = []
        for place, node in enumerate(self.active):
            if fit[place]:
                kept.append(node)
            elif spare := await self._take_spare(place):
                say(f"the spare {spare.facts.hostname} takes the place of {node.facts.hostname}.")
                kept.append(spare)
        if self.least <= len(kept) < len(self.active):
            say(f"no spare is left, so the run goes on with {len(kept)} node{'s' * (len(kept) > 1)}.")
        self.active = kept
        return len(kept) >= self.least

    def close(self) -> None:
        for task in self._waiting.values():
            if not task.cancel():
                task.exception()
