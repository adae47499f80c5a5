"""A simulation of casts on a large mesh: the real relay code and wire format, with a queue in place of the network.

It counts what the controller's host sends, receives and computes for one call to every actor. Links, encryption and
the procs themselves are not simulated.
"""

from __future__ import annotations

import argparse
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from monarch_hpc.runtime.daemon.relay import Relay
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.protocol import tree, wire
from monarch_hpc.shape import Shape

HOME = "controller"
CALLER = wire.address(HOME, wire.CONTROLLER)


class Cluster:
    """Every actor answers at once: all alike, or each with its rank if `distinct`."""

    def __init__(self, hosts: int, per_host: int, distinct: bool = False) -> None:
        names = [
            wire.host_at(f"tcp://10.0.{i // 256}.{i % 256}:26600", "/home/user/.monarch/key") for i in range(hosts)
        ]
        self.group, self.distinct = wire.Group("group", names, names, per_host), distinct
        self.view = tree.encode_view(Shape.of({"hosts": hosts, "gpus": per_host}))
        self.queue: deque[tuple[str, bytes]] = deque()
        self.timers: deque[Callable[[], None]] = deque()
        self.relays = {
            host: Relay(
                partial(self._post, host), lambda *_: None, lambda *_: None, lambda _, do: self.timers.append(do)
            )
            for host in (HOME, *names)
        }
        self.cost: Counter[str] = Counter()
        self.called: set[int] = set()
        self.answers: dict[int, bytes] = {}

    def _post(self, source: str, address: str, message: wire.Message) -> None:
        frame, target = wire.encode(message), wire.host_and_name(address)[0]
        if source != target and HOME in (source, target):
            self.cost.update({"messages": 1, "bytes": len(frame)})
        self.queue.append((address, frame))

    def cast(self, port: int) -> None:
        self.called, self.answers = set(), {}
        call = wire.Call(f"{CALLER}\0001", 0, CALLER, port, self.view, "step", pickle.dumps(((), {}), 5), port)
        self._post(HOME, wire.address(HOME), wire.Cast("group", -1, list(range(len(self.group.hosts))), call, [], True))

    def step(self) -> bool:
        """Deliver one message, or with none left run one timer. Say whether there was either."""
        if self.queue:
            address, frame = self.queue.popleft()
            host, name = wire.host_and_name(address)
            if host in self.relays:
                began = time.process_time_ns()
                self._deliver(host, name, wire.decode(frame))
                self.cost["CPU, ns"] += (time.process_time_ns() - began) * (host == HOME)
        elif self.timers:
            self.timers.popleft()()
        return bool(self.queue or self.timers)

    def _deliver(self, host: str, name: str, message: wire.Message) -> None:
        relay = self.relays[host]
        match message:
            case wire.Cast():
                relay.on_cast(message, self.group)
            case wire.CastDone():
                relay.on_cast_done(message)
            case wire.Merged() if not name:
                relay.on_merged(message)
            case wire.Merged():
                self.answers.update((rank, body) for ranks, _, body in message.parts for rank in ranks)
            case wire.Call() if message.rank not in self.called and message.via is not None:
                self.called.add(message.rank)
                part = ([message.rank], wire.OK, codec.dumps_in_band(message.rank if self.distinct else None))
                self._post(host, wire.address(host), wire.Merged(CALLER, message.reply, message.via, [part]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, nargs="+", default=[32, 256, 2048])
    parser.add_argument("--per-host", type=int, default=8)
    args = parser.parse_args()
    print(f"SIMULATION of one call to every actor, {args.per_host} per host, as the controller's host sees it")
    print(f"{'hosts':>6}{'answers':>10}{'messages':>10}{'bytes':>10}{'CPU, ms':>9}")
    for hosts in args.hosts:
        for distinct in (False, True):
            cluster = Cluster(hosts, args.per_host, distinct)
            for port in (1, 2):  # The first fills caches.
                cluster.cost.clear()
                cluster.cast(port)
                while cluster.step():
                    pass
            assert len(cluster.answers) == hosts * args.per_host
            cost, kind = cluster.cost, "distinct" if distinct else "equal"
            print(f"{hosts:6}{kind:>10}{cost['messages']:10}{cost['bytes']:10,}{cost['CPU, ns'] / 1e6:9.2f}")


if __name__ == "__main__":
    main()
