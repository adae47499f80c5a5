"""The half of a process's runtime that makes calls. `execution/wiring.py` adds the half that runs actors."""

from __future__ import annotations

import threading
from collections.abc import Callable

from monarch_hpc.runtime.calls.exiting import ExitState
from monarch_hpc.runtime.calls.flow import Channels
from monarch_hpc.runtime.calls.lookups import Lookups
from monarch_hpc.runtime.calls.senders import Senders
from monarch_hpc.runtime.calls.supervision import Owner, Supervisor
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire

OnNotice = Callable[[str, str], None]


class HostNews:
    """Who wants to hear what daemons announce."""

    def __init__(self) -> None:
        self.notices: dict[str, OnNotice] = {}  # By host. Each call gets a thread of its own.
        self.outages: dict[str, Callable[[str, str], None]] = {}  # By key file. These run on the I/O thread.

    def on_notice(self, notice: wire.Notice) -> None:
        if listener := self.notices.get(notice.host):
            news = (notice.kind, notice.detail)
            threading.Thread(target=listener, args=news, name="monarch-notice", daemon=True).start()

    def on_outage(self, outage: wire.Outage) -> None:
        if listener := self.outages.get(outage.key_file):
            listener(outage.key_file, outage.state)


class Caller:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner  # Of what this process does outside any actor.
        self.messenger, self.exit = Messenger(), ExitState()
        self.senders = Senders(self.messenger, self.exit)
        self.supervisor = Supervisor(self.senders)
        self.channels = Channels(self.messenger, self.exit)
        self.lookups = Lookups(self.messenger)
        self.host_news = HostNews()
