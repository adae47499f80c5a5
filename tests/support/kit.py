"""Actors and tools that many tests use. Procs import this module, so it must not import pytest."""

import asyncio
import contextlib
import inspect
import os
import socket
import subprocess
import sys
import threading
import time

import zmq
from zmq.utils import z85

from monarch_hpc.actor import Actor, attach_to_workers, endpoint, shutdown_context, this_host
from monarch_hpc.runtime.base.network import reserve_port

TRUST = "trust_all_connections"


class Probe(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


class AsyncProbe(Actor):
    @endpoint
    async def run(self, function, *args):
        result = function(*args)
        return await result if inspect.iscoroutine(result) else result


def procs(**per_host):
    return this_host().spawn_procs(per_host or None)


def probes(kind=Probe, **per_host):
    return procs(**per_host).spawn("probe", kind)


def ask(place, function, *args):
    return place.spawn("probe", Probe).run.call(function, *args).get().values()


def wait_for(path):
    """Block until another process makes a file."""
    while not os.path.exists(path):
        time.sleep(0.01)


async def await_file(path):
    while not os.path.exists(path):
        await asyncio.sleep(0.01)


def note(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def notes(path):
    return path.read_text().splitlines() if path.exists() else []


def fail(error):
    raise error


def free_url():
    return f"tcp://127.0.0.1:{reserve_port()}"


def curve(secret):
    """Return the options of a ZeroMQ socket that dials with this key."""
    secret = z85.encode(secret)
    public = zmq.curve_public(secret)
    return {"curve_secretkey": secret, "curve_publickey": public, "curve_serverkey": public}


class Workers:
    """Daemons, each of which stands for a host."""

    PROGRAM = os.path.join(os.path.dirname(sys.executable), "process_allocator")

    def __init__(self):
        self.processes, self.urls = [], []

    def start(self, *options, url=None, **env):
        self.urls.append(url or free_url())
        command = [self.PROGRAM, f"--addr={self.urls[-1]}", *options]
        self.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, **env}))
        return self.urls[-1]

    def attach(self, count):
        return attach_to_workers(workers=[self.start() for _ in range(count)], ca=TRUST).get()

    def close(self):
        shutdown_context().get(60)
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.wait(30)


class Cable:
    """A TCP proxy to one worker, whose connections can be cut."""

    def __init__(self, url):
        self._target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.plugged, self.carried, self._ends = True, 0, set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._listener.accept()[0],), daemon=True).start()

    def _join(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._ends |= {near, far}
            if self.plugged:
                back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                back.start()
                self._pump(near, far)
                back.join()
            self._ends -= {near, far}

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.carried += len(data)
                sink.sendall(data)
        self._shut([source, sink])

    def _shut(self, ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """Drop the connections, with whatever they hold. New ones get through while `plugged` is true."""
        self._shut(list(self._ends))

    def close(self):
        self.plugged = False
        self._shut([self._listener])
        self._listener.close()
        self.cut()
