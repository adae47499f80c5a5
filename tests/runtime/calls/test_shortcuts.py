"""Direct connections between busy procs on different hosts, which must change nothing but speed."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import signal
import socket
import struct

import psutil
import pytest
import zmq
from kit import TRUST, AsyncProbe, Probe, curve, note, notes
from shell import eventually
from zmq.utils.monitor import recv_monitor_message

from monarch_hpc.actor import SupervisionError, attach_to_workers

pytestmark = pytest.mark.leak_check


def connections(pid, status=psutil.CONN_ESTABLISHED):
    return [one for one in psutil.Process(pid).net_connections("inet") if one.status == status]


@contextlib.contextmanager
def paused(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def busy(mesh, workers):
    """Call one actor until it answers with its daemon paused, and return its pid."""

    def answers_alone():
        assert [future.get() for future in [mesh.run.call_one(int, n) for n in range(100)]] == list(range(100))
        with paused(workers.processes), contextlib.suppress(TimeoutError):
            return mesh.run.call_one(os.getpid).get(timeout=0.5)

    return eventually(answers_alone)


def raise_a_firewall():
    """Break this process's connections, and have its ports drop every packet."""
    attach_filter, drop_all = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    for one in connections(os.getpid(), psutil.CONN_LISTEN):
        with socket.socket(fileno=os.dup(one.fd)) as port:
            port.setsockopt(socket.SOL_SOCKET, attach_filter, struct.pack("HP", 1, ctypes.addressof(drop_all)))
    for one in connections(os.getpid()):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(one.fd)) as end:
            end.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("kind", [Probe, AsyncProbe])
def test_a_busy_controller_needs_no_daemon_for_a_call(workers, kind):
    mesh = workers.attach(1).spawn_procs().spawn("probe", kind)
    ports = set(connections(os.getpid(), psutil.CONN_LISTEN))
    assert len(connections(busy(mesh, workers))) == 2
    assert set(connections(os.getpid(), psutil.CONN_LISTEN)) <= ports  # The controller has dialled both.


def test_busy_actors_call_each_other_directly_and_hang_up_at_an_end(workers):
    hosts = workers.attach(2)
    here, there = (hosts.slice(hosts=index).spawn_procs() for index in range(2))
    caller, callee = here.spawn("probe", AsyncProbe), there.spawn("probe", Probe)
    pid, daemons = caller.run.call_one(os.getpid).get(), [process.pid for process in workers.processes]

    async def answers_alone():
        for future in [callee.run.call_one(int) for _ in range(100)]:
            await future
        with paused(list(map(psutil.Process, daemons))), contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(callee.run.call_one(int, "7"), 1)

    assert eventually(lambda: caller.run.call_one(answers_alone).get()) == 7
    there.stop().get()
    eventually(lambda: not connections(pid))


def test_a_broken_shortcut_loses_and_repeats_nothing_and_is_given_up(workers, tmp_path):
    mesh = workers.attach(1).spawn_procs().spawn("probe", Probe)
    pid, log = busy(mesh, workers), tmp_path / "log"
    for number in range(2000):
        mesh.run.broadcast(note, log, number)
        if number == 1000:
            mesh.run.broadcast(raise_a_firewall)
    assert mesh.run.call_one(notes, log).get() == [str(number) for number in range(2000)]
    assert not connections(pid)

    def has_given_up():
        assert mesh.run.call_one(int, "7").get() == 7
        return len(connections(pid, psutil.CONN_LISTEN)) == 1  # The port of its answers has closed.

    eventually(has_given_up)


def test_the_answer_before_a_death_arrives(workers, faults):
    hosts = workers.attach(1)
    for _ in range(3):
        mesh = hosts.spawn_procs().spawn("probe", Probe)
        busy(mesh, workers)
        mesh.run.call_one(raise_a_firewall).get()
        last, fatal = mesh.run.call_one(int, "7"), mesh.run.call_one(os._exit, 1)
        assert last.get() == 7
        with pytest.raises(SupervisionError):
            fatal.get()


def test_strangers_get_nothing_through_a_shortcuts_ports(workers):
    mesh = workers.attach(1).spawn_procs().spawn("probe", Probe)
    ports = [one.laddr.port for one in connections(busy(mesh, workers), psutil.CONN_LISTEN)]
    assert len(ports) == 2
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        monitors = []
        for port, kind, options in itertools.product(ports, [zmq.PUSH, zmq.PULL], [{}, curve(os.urandom(32))]):
            stranger = stack.enter_context(context.socket(kind))
            for option, value in {"linger": 0, **options}.items():
                setattr(stranger, option, value)
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            monitors.append(stack.enter_context(stranger.get_monitor_socket(events)))
            stack.callback(stranger.disable_monitor)
            stranger.connect(f"tcp://127.0.0.1:{port}")
        assert {recv_monitor_message(monitor)["event"] for monitor in monitors} == {zmq.EVENT_DISCONNECTED}
    assert mesh.run.call_one(int).get() == 0


def test_procs_open_no_port_where_a_site_limits_them(workers):
    hosts = attach_to_workers(workers=[workers.start(MONARCH_PORTS="20000-29999")], ca=TRUST)
    mesh = hosts.spawn_procs().spawn("probe", Probe)
    for _ in range(10):
        assert sum(future.get() for future in [mesh.run.call_one(int, 1) for _ in range(100)]) == 100
    assert not psutil.Process(mesh.run.call_one(os.getpid).get()).net_connections("inet")
