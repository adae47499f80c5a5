"""Peers without the key, at a daemon of our own."""

import contextlib
import os
import pickle
import random
import socket
import stat
import sys

import psutil
import pytest
import zmq
from kit import TRUST, Probe, curve, probes

from monarch_hpc import config
from monarch_hpc.actor import attach_to_workers
from monarch_hpc.runtime.protocol import wire

pytestmark = pytest.mark.leak_check


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def spawn_frames(url, trap):
    """What would make a daemon start a proc that unpickles the trap."""
    host = wire.host_at(url, "")
    group, me = wire.Group("g", [host], ["here"], 1), wire.address("stranger", wire.CONTROLLER)
    version = sys.modules["monarch_hpc.runtime.base.system"].VERSIONS
    inherited = (b"/", [], None, {}, {}, wire.Script("home", me, b"", b"", [], "", None), {})
    spawn = wire.Spawn(
        group, "p", me, me, version, *inherited, {}, [], [0], [], pickle.dumps(trap), {}, wire.Timeouts()
    )
    cast = wire.encode(wire.Cast("g", 0, [], spawn))
    return [
        wire.encode(wire.Hello(wire.VERSION, ["stranger"], True, wire.Timeouts())),
        wire.encode(wire.Data(0, 0, 0, "", cast)),
    ]


def test_only_the_key_gets_anything_unpickled(workers, tmp_path):
    mesh = workers.attach(1).spawn_procs().spawn("probe", Probe)
    (url,) = workers.urls
    with open(f"{os.environ['MONARCH_HOME']}/key") as file:
        right = bytes.fromhex(file.read())
    peers = {"none": {}, "plain": {"plain_username": b"a", "plain_password": b"b"}, "wrong": curve(os.urandom(32))}
    dice = random.Random(0)
    for junk in [
        b"GET / HTTP/1.0\r\n\r\n",
        pickle.dumps(Trap(tmp_path / "raw")),
        *(dice.randbytes(999) for _ in "123"),
    ]:
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as raw, contextlib.suppress(OSError):
            raw.sendall(junk)
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        for name, options in {**peers, "right": curve(right)}.items():
            dealer = stack.enter_context(context.socket(zmq.DEALER))
            for option, value in {"linger": 0, "sndtimeo": 0, **options}.items():
                setattr(dealer, option, value)
            dealer.connect(url)
            for frame in spawn_frames(url, Trap(tmp_path / name)):
                with contextlib.suppress(zmq.Again):
                    dealer.send(frame)
            assert bool(dealer.poll(60_000 if name == "right" else 300)) == (name == "right")
        while not (tmp_path / "right").exists():  # The same frames do work with the key.
            assert mesh.run.call_one(int).get() == 0
    assert os.listdir(tmp_path) == ["right"]
    assert mesh.run.call_one(int).get() == 0


def test_a_controller_with_another_key_is_told(workers, tmp_path):
    config.configure(mesh_attach_config_timeout="2s")
    with pytest.raises(RuntimeError, match="its key"):
        attach_to_workers(workers=[workers.start(MONARCH_HOME=str(tmp_path))], ca=TRUST).get()


def test_dialling_a_port_of_another_zeromq_program_fails_and_spares_other_meshes():
    mesh = probes()
    config.configure(mesh_attach_config_timeout="4s")
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")  # Such as a Jupyter kernel's.
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        hosts = attach_to_workers(workers=[f"tcp://127.0.0.1:{one.getsockname()[1]}" for one in servers], ca=TRUST)
        for server in servers:  # ZeroMQ gives up on most of these connections, not on all.
            connection = stack.enter_context(server.accept()[0])
            connection.recv(10)
            connection.sendall(greeting)
        with pytest.raises(RuntimeError, match="Check that a worker runs there"):
            hosts.initialized.get(timeout=30)
    assert probes().run.call_one(int).get() == mesh.run.call_one(int).get() == 0


def test_a_local_program_opens_no_port_and_keeps_its_files_private():
    pid = probes().run.call_one(os.getpid).get()
    family = [psutil.Process(pid), *psutil.Process(pid).parents()[:2]]
    assert not [connection for process in family for connection in process.net_connections("inet")]
    folders = {os.path.dirname(one.laddr) for process in family for one in process.net_connections("unix") if one.laddr}
    assert [stat.S_IMODE(os.stat(folder).st_mode) for folder in folders] == [0o700]


def test_no_key_travels_in_a_pickle_or_a_command_line(workers):
    hosts = workers.attach(1)
    place = hosts.spawn_procs()
    parcel = pickle.dumps([hosts, place, place.spawn("probe", Probe).get()])
    commands = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # A proc of the last test may only now be reaped.
            commands += process.cmdline()
    assert workers.PROGRAM in commands
    seen = parcel + str(commands).encode()
    with open(f"{os.environ['MONARCH_HOME']}/key") as file:
        key = bytes.fromhex(file.read())
    assert not any(form in seen for form in (key, key.hex().encode(), zmq.utils.z85.encode(key)))
