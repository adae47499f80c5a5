"""The daemon's part in shortcuts: it sends the copies that processes leave in the spool, in batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from monarch_hpc.runtime.protocol import wire
from monarch_hpc.runtime.sockets.loop import Loop
from monarch_hpc.runtime.sockets.spool import Spool

_DELAY = 0.01


class SpoolSender:
    """Sends a copy after a short delay, or at `flush`."""

    def __init__(self, loop: Loop, folder: str, post: Callable[[str, wire.Message], None]) -> None:
        self._loop, self._post, self._spool = loop, post, Spool(folder, create=True)
        self.is_holding = False
        loop.add_reader(self._spool.fd, self._hold)

    def _hold(self) -> None:
        self.is_holding = True
        self._loop.remove_reader(self._spool.fd)
        self._loop.later(_DELAY, self._release)

    def _release(self) -> None:
        self.is_holding = False
        self._loop.add_reader(self._spool.fd, self._hold)
        self.flush()

    def flush(self) -> None:
        batches = defaultdict(list)
        for sent in map(wire.decode, self._spool.read()):
            batches[sent.sender, sent.to].append((sent.number, sent.frame))
        for (sender, to), frames in batches.items():
            self._post(to, wire.Copies(sender, frames))

    def close(self) -> None:
        self._spool.close()
