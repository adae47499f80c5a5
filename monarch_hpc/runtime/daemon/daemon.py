"""The daemon of one host. It starts procs, routes by header, and tells watchers of deaths.

It runs no user code and unpickles nothing, so it answers its peers whatever the procs do. Every controller has one of
its own, which is `this_host()` and its way to all other hosts.
"""

from __future__ import annotations

import math
import os
import shutil
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import monarch_hpc
from monarch_hpc.runtime.base import files, system
from monarch_hpc.runtime.daemon.bulk_transfer import BulkTransfer
from monarch_hpc.runtime.daemon.inspector import Inspector
from monarch_hpc.runtime.daemon.output import Forwarder
from monarch_hpc.runtime.daemon.peers import Peers
from monarch_hpc.runtime.daemon.preforked import PreforkedServer
from monarch_hpc.runtime.daemon.proc_manager import ProcManager
from monarch_hpc.runtime.daemon.relay import Relay
from monarch_hpc.runtime.daemon.spool_sender import SpoolSender
from monarch_hpc.runtime.protocol import stats, wire
from monarch_hpc.runtime.sockets import bulk
from monarch_hpc.runtime.sockets.loop import Action, Loop
from monarch_hpc.runtime.sockets.memory import File
from monarch_hpc.runtime.sockets.transport import DATAGRAM_BYTES, PeerSocket, Transport, restore_inbox, socket_files

_TOMBSTONES = 4096
_UNKNOWN_AFTER = 30
_HASTY: dict[str, Any] = {"deadline": 3, "patience": 0.5}  # For procs that nobody is left to wait for.


class Daemon:
    """Serves one host.

    Args:
        urls: Where to listen. The first that binds is used, and is then in `url`.
        key_file: Only peers that can read this key get in.
        log_dir: Where procs' output is kept. By default it goes when the daemon does.
        idle_timeout: End after this many seconds with no procs.
    """

    def __init__(
        self,
        urls: Iterable[str],
        key_file: str | Path,
        *,
        log_dir: str | Path | None = None,
        idle_timeout: float | None = None,
        folder: str | None = None,
    ) -> None:
        self._loop, self._transport = Loop(), Transport()
        try:
            self._peers = Peers(self._loop, self._transport, urls, str(key_file), self._deliver, self._on_link_lost)
        except BaseException:
            self._loop.close()
            self._transport.close()
            raise
        self.url = self._peers.url
        self.folder = folder or system.private_folder()
        self._inbox, self._datagrams, self._fd_socket = self._transport.inbox(self.folder, "")
        self._bulk_transfer = BulkTransfer(self._loop, self.folder, self._post, self._deliver)
        self._spool_sender = SpoolSender(self._loop, self.folder, self._post)
        self._forwarder = Forwarder(self._loop, self._post)
        logs = os.path.abspath(log_dir or f"{self.folder}/logs")
        self._proc_manager = ProcManager(self._forwarder, logs, bool(log_dir), self._on_process_ended)
        write = self._forwarder.disk.submit
        self._inspector = Inspector(
            self._loop, self.folder, self._proc_manager, write, self._post, self._deliver, self._neighbours
        )
        self._relay = Relay(self._post, self._spawn, self._expect, self._loop.later)
        self._peer_sockets: dict[str, PeerSocket] = {}  # The live processes of this host.
        self._dead: dict[str, wire.ExitReason] = {}
        self._groups: dict[str, wire.Group] = {}  # Those with procs here, and the latest that had.
        self._defined: dict[str, dict[str, wire.Group]] = {}  # Those that each process of this host casts to.
        self._early: dict[str, list[Callable[[bool], None]]] = {}  # What has overtaken the spawn of its group.
        self._watchers: dict[str, dict[str, str]] = {}  # Name -> watcher -> what that calls this host.
        self._expecting: dict[str, set[str]] = {}  # Host -> who must hear if it is lost.
        self._left: deque[str] = deque(maxlen=_TOMBSTONES)  # The latest procs to have run their exit hooks.
        self._when_empty: list[Action] = []
        self._why: str | None = None
        self._idle = 0
        self._alias = ""  # The latest of the names that processes have for this host.
        self._handlers = self._handler_table()
        self._loop.add_socket(self._inbox, self._on_inbox)
        receive = partial(self._datagrams.recv, DATAGRAM_BYTES)
        self._loop.add_reader(self._datagrams.fileno(), partial(self._take, receive))
        self._loop.add_reader(self._fd_socket.fileno(), self._on_fd_socket)
        self._folder_lock = system.keep_folder(self.folder)
        self.every(1, self._restore_files)
        self.every(10, lambda: self._relay.grow_older(10))
        if idle_timeout is not None:
            self.every(idle_timeout / 10, self._count_idle_time)

    def _handler_table(self) -> dict[type, Callable[[Any], None]]:
        """Return every message that is meant for a daemon itself. Those of links end in `Peers`."""
        return {
            # Routing and casts.
            wire.Routed: lambda routed: self._route(routed.to, routed.frame),
            wire.Define: self._on_define,
            wire.Cast: self._on_cast,
            wire.CastDone: self._relay.on_cast_done,
            wire.Merged: self._relay.on_merged,
            # Bulk data between hosts.
            wire.Offer: self._bulk_transfer.on_offer,
            wire.Invite: self._bulk_transfer.on_invite,
            wire.FetchPiece: self._bulk_transfer.on_fetch_piece,
            wire.Piece: self._bulk_transfer.on_piece,
            # Procs and their output.
            wire.Arrived: lambda arrived: self._deliver(arrived.name, wire.encode(arrived)),
            wire.Leaving: self._on_leaving,
            wire.Kill: self._on_kill,
            wire.Drain: self._on_drain,
            wire.Printed: self._forwarder.on_printed,
            # Deaths and outages.
            wire.Watch: self._on_watch,
            wire.Subscribe: self._on_subscribe,
            wire.Died: lambda died: self._end_orphans(lambda owner: owner == died.address),
            wire.HostLost: lambda lost: self._end_orphans(lambda owner: wire.host_and_name(owner)[0] == lost.host),
            wire.Guard: lambda guard: self._peers.guard(guard, partial(self._post, guard.sender)),
            wire.GiveUp: self._peers.give_up,
            # Commands and inspection.
            wire.Control: self._on_control,
            wire.InspectRequest: self._inspector.on_request,
            wire.InspectReply: self._inspector.on_reply,
        }

    def serve(self) -> str:
        """Run until `stop`, or until a controller says "shutdown" or "bounce". End all procs, and return why."""
        if threading.current_thread() is threading.main_thread():
            self._loop.on_signal(signal.SIGTSTP, self._suspend)
        try:
            while self._why is None or self._proc_manager.procs:
                self._loop.turn()
        finally:
            self._proc_manager.close()
            self._peers.close(f"has ended ({self._why or 'interrupted'}).", orderly=False)
            for peer_socket in self._peer_sockets.values():
                peer_socket.close()
            sockets = self._inbox, self._datagrams, self._fd_socket
            for part in (*sockets, self._bulk_transfer, self._spool_sender, self._forwarder.disk):
                part.close()
            os.close(self._folder_lock)
            self._loop.close()
            self._transport.close()
            shutil.rmtree(self.folder, ignore_errors=True)
            if self.url.startswith("ipc://") and not self.url.startswith("ipc://@"):
                Path(self.url.removeprefix("ipc://")).unlink(missing_ok=True)
        return self._why

    def stop(self, why: str) -> None:
        if self._why is None:
            self._why = why
            self._end_all_procs(f"was stopped because its daemon has ended ({why})")
            self._loop.later(_HASTY["deadline"] + 5, self._proc_manager.close)  # A proc that even SIGKILL cannot end.

    def on_signal(self, signum: int, action: Action) -> None:
        """Run an action in the loop on a signal. SLURM may send it to every process of a job, so procs survive it."""
        self._loop.on_signal(signum, action)
        if "SLURM_JOB_ID" in os.environ:
            self._proc_manager.shield.add(signum)

    def every(self, seconds: float, action: Action) -> None:
        self._loop.every(seconds, action)

    def notify(self, kind: str, detail: str = "") -> None:
        """Tell every attached controller."""
        for watcher, host in self._watchers.get("", {}).items():
            self._post(watcher, wire.Notice(host, kind, detail))

    def save_stacks(self) -> None:
        """Keep all procs' stacks beside their logs. They answer this before any request to end that follows it."""
        self._inspector.on_request(wire.InspectRequest(stats.STACKS))

    def _neighbours(self) -> list[str]:
        """Return a controller's workers, or a worker's controllers."""
        if self._peers.is_controller:
            return [host for host, watchers in self._expecting.items() if watchers and host not in self._peers.aliases]
        watchers = map(wire.host_and_name, self._watchers.get("", {}))
        return [host for host, name in watchers if name == wire.CONTROLLER]

    @property
    def controllers(self) -> int:
        return sum(wire.host_and_name(watcher)[1] == wire.CONTROLLER for watcher in self._watchers.get("", {}))

    def serve_controller(self, host: str, lifeline: int, preforked: PreforkedServer) -> None:
        """Be the daemon of the controller that holds the other end of `lifeline`, and end when that does."""

        def end() -> None:
            self._loop.remove_reader(lifeline)
            self._on_process_ended(wire.CONTROLLER, wire.ExitReason(host, "has ended.", socket.gethostname()))
            self.stop("its controller has ended")

        self._answer_to(host)
        self._proc_manager.preforked = preforked
        self._peers.is_controller, self._bulk_transfer.may_listen = True, False
        self._inspector.has_controller = True
        self._peer_sockets[wire.CONTROLLER] = self._transport.peer_socket(self.folder, wire.CONTROLLER)
        self._loop.add_reader(lifeline, end)
        for signum in system.WARNINGS if "SLURM_JOB_ID" in os.environ else [signal.SIGTERM, signal.SIGUSR2]:
            self.on_signal(signum, lambda: None)  # The controller decides what they mean.
        self.serve()

    def _suspend(self) -> None:
        self._peers.announce_suspension()
        time.sleep(0.2)  # For ZeroMQ's thread to send that.
        os.kill(os.getpid(), signal.SIGSTOP)

    def _restore_files(self) -> None:
        """A site's cleaner may empty the temp folder. Each process then puts its own sockets back."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        if not system.make_private(self.folder):
            return self.stop(f"its folder {self.folder} was removed, and another user has taken the name")
        self._loop.touched.add(self._inbox)
        if fd_socket := restore_inbox(self.folder, "", self._inbox):
            self._on_fd_socket()
            self._loop.remove_reader(self._fd_socket.fileno())
            self._fd_socket.close()
            self._fd_socket = fd_socket
            self._loop.add_reader(fd_socket.fileno(), self._on_fd_socket)

    def _count_idle_time(self) -> None:
        self._idle = 0 if self._proc_manager.procs else self._idle + 1
        if self._idle > 10:
            self.stop("idle")

    # Routing.

    def _post(self, address: str, message: wire.Message) -> None:
        try:
            frame = wire.encode(message)
        except TypeError:  # Its body is no bytes.
            frame, body = bulk.detach(message)
            return self._route(address, frame, body.file)
        self._route(address, frame)

    def _take(self, receive: Callable[[], bytes]) -> None:
        """Handle a message from a process of this host."""
        message = wire.decode(receive())
        self._handlers[type(message)](message)

    def _on_inbox(self) -> None:
        if self._spool_sender.is_holding:  # This message must not overtake what its sender has left in the spool.
            self._spool_sender.flush()
        self._take(self._inbox.recv)

    def _on_fd_socket(self) -> None:
        while received := bulk.receive(self._fd_socket):
            self._route(*received)
        files.fill_reserve()

    def _route(self, address: str, frame: bytes, file: File | None = None) -> None:
        host, _, name = address.partition("\0")
        if host not in self._peers.aliases:
            if file:
                self._bulk_transfer.to_host(self._alias, host, name, frame, file)
            else:
                self._peers.send(host, name, frame)
        elif name:
            self._deliver(name, frame, file)
        else:
            self._loop.soon(partial(self._deliver, name, frame, file))

    def _deliver(self, name: str, frame: bytes, file: File | None = None) -> None:
        if not name:
            message = bulk.attach(frame, partial(bulk.SharedBody, file=file)) if file else wire.decode(frame)
            self._handlers[type(message)](message)
        elif name not in self._peer_sockets:
            if name not in self._dead:
                self._when_spawned(name, lambda spawned: self._deliver(name, frame, file) if spawned else None)
        elif file:
            self._bulk_transfer.to_process(name, frame, file)
        elif self._bulk_transfer.holds_for(name) and type(wire.decode(frame)) is wire.Died:
            self._bulk_transfer.when_handed_over(name, partial(self._deliver, name, frame))
        else:
            self._peer_sockets[name].send(frame, wire.may_overtake(frame))

    def _answer_to(self, host: str) -> None:
        self._alias = host
        self._peers.aliases.add(host)

    def _when_spawned(self, name: str, action: Callable[[bool], None]) -> None:
        """Hold what overtook the spawn of a proc or group. The action is told whether that came in the end."""
        group = name.partition(".")[0]
        if group not in self._early:
            self._loop.later(_UNKNOWN_AFTER, lambda: self._release(group, False))
        self._early.setdefault(group, []).append(action)

    def _release(self, group: str, spawned: bool) -> None:
        for action in self._early.pop(group, []):
            action(spawned)

    def _on_define(self, define: wire.Define) -> None:
        groups = self._defined.setdefault(define.process, {})
        if define.group:
            groups[define.id] = define.group
            self._release(f"table of {define.id}", True)
        else:
            groups.pop(define.id, None)

    def _on_cast(self, cast: wire.Cast) -> None:
        message = cast.message
        if isinstance(message, wire.Spawn):
            self._relay.on_cast(cast, message.group)
        elif cast.here < 0:
            if group := self._defined.get(wire.host_and_name(message.sender)[1], {}).get(cast.group):
                self._relay.on_cast(cast, group)
            else:  # A cast with bulk data comes by the fd socket, and may overtake the table of its group.
                self._when_spawned(f"table of {cast.group}", lambda came: self._on_cast(cast) if came else None)
        elif cast.group in self._groups:
            self._relay.on_cast(cast, self._groups[cast.group])
        else:
            self._when_spawned(cast.group, lambda spawned: self._on_cast(cast) if spawned else None)

    def _on_drain(self, drain: wire.Drain) -> None:
        if proc := self._proc_manager.procs.get(drain.name):
            proc.capture.drain()

    def _on_leaving(self, leaving: wire.Leaving) -> None:
        if peer_socket := self._peer_sockets.get(leaving.name):
            peer_socket.close()
        self._left.append(leaving.name)

    # Procs.

    def _spawn(self, spawn: wire.Spawn, index: int) -> None:
        group, host = spawn.group, spawn.group.hosts[index]
        self._restore_files()
        self._answer_to(host)
        self._groups[group.id] = group
        self._idle = 0
        ranks = range(index * group.per_host, (index + 1) * group.per_host)
        new = [rank for rank in ranks if rank not in group.kept and not self._has_started(group.name(rank))]
        for name in map(group.name, new):
            self._peer_sockets[name] = self._transport.peer_socket(self.folder, name)
        self._proc_manager.start([wire.Launch(self.folder, host, index, rank, spawn) for rank in new])
        owner_host, owner = wire.host_and_name(spawn.owner)
        self._on_watch(wire.Watch(wire.address(host), {owner_host: [owner]}, spawn.timeouts), adjust=False)
        self._release(group.id, True)
        if self._why:
            self._end_all_procs("was not started because its daemon is ending")
        if len(self._groups) > _TOMBSTONES // 16:
            self._forget_old_groups()

    def _has_started(self, name: str) -> bool:
        return name in self._peer_sockets or name in self._dead

    def _forget_old_groups(self) -> None:
        for group in list(self._groups.values())[: -_TOMBSTONES // 32]:
            if not any(name.startswith(group.id) or name in group.kept.values() for name in self._peer_sockets):
                del self._groups[group.id]

    def _on_kill(self, kill: wire.Kill) -> None:
        self._end_procs(kill, orderly=True)
        for name in kill.names:
            if not self._has_started(name):
                late = wire.replace(kill, names=[name])
                self._when_spawned(name, lambda spawned, late=late: self._on_kill(late) if spawned else None)  # type: ignore[misc]

    def _end_procs(self, kill: wire.Kill, orderly: bool) -> None:
        for proc in filter(None, map(self._proc_manager.procs.get, kill.names)):
            proc.stop_reason = proc.stop_reason or (kill.reason, orderly)
            self._deliver(proc.name, wire.encode(wire.replace(kill, names=[])))
            if (delay := kill.deadline if proc.stopped_for is None else 0) < math.inf:
                self._loop.later(delay, partial(self._proc_manager.kill, proc))

    def _end_all_procs(self, reason: str) -> None:
        self._end_procs(wire.Kill(list(self._proc_manager.procs), reason, **_HASTY), orderly=False)

    def _end_orphans(self, is_gone: Callable[[str], bool]) -> None:
        orphans = [name for name, proc in self._proc_manager.procs.items() if is_gone(proc.launch.spawn.owner)]
        if orphans:
            self.save_stacks()
        self._end_procs(wire.Kill(orphans, "was stopped because its owner has ended", **_HASTY), orderly=True)

    def _on_control(self, control: wire.Control) -> None:
        def answer() -> None:
            facts = wire.HostFacts(
                hostname=socket.gethostname(),
                python=system.PYTHON_VERSION,
                version=monarch_hpc.__version__,
                cpus=system.cpu_count(),
                gpus=system.gpu_count(),
                controllers=self.controllers,
                procs=len(self._proc_manager.procs),
            )
            self._post(control.sender, wire.Reply(control.port, 0, wire.OK, wire.encode(facts)))

        if control.verb == "stop_procs":
            self._end_all_procs("was stopped by `monarch stop`")
        elif control.verb != "facts":
            self.stop(control.verb)
        if control.verb != "facts" and self._proc_manager.procs:
            self._when_empty.append(answer)
        else:
            answer()

    # Deaths.

    def _expect(self, watcher: str, host: str) -> None:
        self._expecting.setdefault(host, set()).add(watcher)

    def _on_watch(self, watch: wire.Watch, adjust: bool = True) -> None:
        if adjust:
            self._peers.set_timeouts(watch.names, watch.timeouts)
        for host, names in watch.names.items():
            self._expect(watch.watcher, host)
            subscribe = wire.Subscribe(watch.watcher, host, names)
            if host in self._peers.aliases:
                self._on_subscribe(subscribe)
            else:
                self._post(wire.address(host), wire.replace(subscribe, timeouts=watch.timeouts if adjust else None))

    def _on_subscribe(self, subscribe: wire.Subscribe) -> None:
        if subscribe.timeouts:
            self._peers.set_timeouts(wire.host_and_name(subscribe.watcher)[:1], subscribe.timeouts)
        for name in subscribe.names:
            self._subscribe(subscribe, name, True)

    def _subscribe(self, subscribe: wire.Subscribe, name: str, may_come: bool) -> None:
        if not name or name in self._peer_sockets:
            self._watchers.setdefault(name, {})[subscribe.watcher] = subscribe.host
        elif may_come and name not in self._dead:
            self._when_spawned(name, partial(self._subscribe, subscribe, name))
        else:
            unknown = wire.ExitReason(name, "is unknown to its daemon: it ended long ago, or the daemon has restarted.")
            self._post(subscribe.watcher, wire.Died(wire.address(subscribe.host, name), self._dead.get(name, unknown)))

    def _on_process_ended(self, name: str, exit_reason: wire.ExitReason) -> None:
        self._spool_sender.flush()  # Its last messages go before the news of its end.
        if peer_socket := self._peer_sockets.pop(name, None):
            peer_socket.close()
        self._inspector.forget(name)
        others = system.stacks_file(self.folder, name), system.children_socket(self.folder, name)
        for path in (*socket_files(self.folder, name), *others):
            Path(path).unlink(missing_ok=True)
        self._dead[name] = exit_reason
        if len(self._dead) > _TOMBSTONES:
            del self._dead[next(iter(self._dead))]
        self._defined.pop(name, None)
        self._bulk_transfer.forget_process(name)
        watchers = self._watchers.pop(name, {})
        news = [(to, wire.Died(wire.address(host, name), exit_reason)) for to, host in watchers.items()]
        if exit_reason.orderly and not self._why:
            self._loop.later(0, partial(self._tell_after_last_replies, name, news))  # By then the inbox has been read.
        else:
            self._tell(news)
        for expecting in self._expecting.values():
            expecting.difference_update(wire.address(host, name) for host in self._peers.aliases)
        while self._when_empty and not self._proc_manager.procs:
            self._when_empty.pop()()

    def _tell(self, news: list[tuple[str, wire.Died]]) -> None:
        for watcher, died in news:
            self._post(watcher, died)

    def _tell_after_last_replies(self, name: str, news: list[tuple[str, wire.Died]]) -> None:
        """A large reply may take long to reach its host, and the news of its sender's end would fail the call."""
        for _, died in news:
            if died.exit_reason.mishap and name in self._left:  # Libraries often crash in their own teardown.
                died.exit_reason.mishap = ""
        self._on_fd_socket()
        self._bulk_transfer.when_sent(partial(self._tell, news))

    def _on_link_lost(self, host: str, exit_reason: wire.ExitReason) -> None:
        on_host = wire.address(host)
        for watchers in self._watchers.values():
            for watcher in [watcher for watcher in watchers if watcher.startswith(on_host)]:
                del watchers[watcher]
        for expecting in self._expecting.values():
            expecting.difference_update([watcher for watcher in expecting if watcher.startswith(on_host)])
        for watcher in self._expecting.pop(host, ()):
            self._post(watcher, wire.HostLost(host, exit_reason))
        self._bulk_transfer.forget_host(host)
        self._relay.on_host_lost(host)
