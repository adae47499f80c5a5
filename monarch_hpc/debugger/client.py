"""`monarch debug`: finds a debug server in the store, and joins the terminal to it."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from monarch_hpc.debugger import address
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import network
from monarch_hpc.launch import processes
from monarch_hpc.launch.store import status
from monarch_hpc.observe import listing
from monarch_hpc.observe.listing import DebugAddress

_NETCATS = ("ncat", "nc", "netcat")
_NONE = "A script starts its debugger at its first breakpoint(), and prints the command that attaches."

Send = Callable[[bytes], object]
Receive = Callable[[], bytes]


def _is_at(found: DebugAddress, host: str) -> bool:
    ips = network.resolve(host)
    is_here = found.hostname == socket.gethostname()
    if found.ip in ips:
        return is_here or network.is_routable(found.ip)
    if is_here and any(ip.startswith("127.") or ip == "::1" for ip in ips):
        return True
    return host.lower() in (found.hostname.lower(), found.hostname.lower().partition(".")[0])


def _reachable(found: DebugAddress) -> DebugAddress | None:
    """Return the address to dial from this machine, if there is one."""
    if network.is_routable(found.ip):
        return found
    is_here, everywhere = found.hostname == socket.gethostname(), found.ip in ("0.0.0.0", "::")
    if everywhere:
        loopback = "::1" if ":" in found.ip else "127.0.0.1"
        return DebugAddress(found.hostname, loopback if is_here else found.hostname, found.port, found.token)
    return found if is_here else None


def _answers(found: DebugAddress) -> bool:
    return processes.answers(f"tcp://{network.join_port(found.ip, found.port)}")


def locate(handle: str | None = None, host: str | None = None, port: int | None = None) -> DebugAddress:
    """Return the one debug server that fits. Its token is empty if neither the store nor the environment has it."""
    if port is not None and not 0 < port < 65536:
        raise UsageError(f"{port} is not a port. Give one from 1 to 65535.")
    if handle is None:
        host, port = host or address.setting("HOST") or None, port or address.chosen_port() or None
    servers = status.everything() if handle is None else [status.find(handle)]
    if handle is not None and servers[0].over:
        raise UsageError(servers[0].explain(quote_log=False))
    fitting = [
        (current.server.handle, found)
        for current in servers
        for controller in listing.controllers(current.server)
        if (found := controller.debugger) and port in (None, found.port) and (host is None or _is_at(found, host))
    ]
    live = [(name, near) for name, found in fitting if (near := _reachable(found)) and _answers(near)]
    if len(live) > 1:
        rows = [f"monarch debug {name} --host {found.hostname} --port {found.port}" for name, found in live]
        raise UsageError("\n  ".join([f"You have {len(live)} debuggers there. Choose one:", *rows]))
    if live:
        return live[0][1]
    for _, far in fitting:
        if not _reachable(far):
            raise UsageError(f"That debugger listens on localhost of {far.hostname}. Run this command there.")
    # A token from the environment goes only to an address that the user has named.
    if handle is None and (host or port):
        named = DebugAddress(
            host or "localhost", host or "127.0.0.1", port or address.DEFAULT_PORT, address.setting("TOKEN")
        )
        if _answers(named):
            return named
        raise UsageError(f"No debugger answers at {network.join_port(named.ip, named.port)}. {_NONE}")
    raise UsageError(f"{f'{handle} has' if handle else 'You have'} no debugger that answers. {_NONE}")


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


@contextlib.contextmanager
def _connection(found: DebugAddress) -> Iterator[tuple[Send, Receive]]:
    """The token goes down a pipe, since other users can read a command line."""
    if netcat := next(filter(None, map(shutil.which, _NETCATS)), None):
        child = subprocess.Popen([netcat, found.ip, str(found.port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert child.stdin and child.stdout
        to_child, from_child = child.stdin.fileno(), child.stdout.fileno()
        try:
            yield lambda data: _write_all(to_child, data), lambda: os.read(from_child, 1 << 16)
        finally:
            child.kill()
            child.wait()
    else:
        with socket.create_connection((found.ip, found.port)) as connection:
            yield connection.sendall, lambda: connection.recv(1 << 16)


def _pass_input(send: Send, opening: bytes) -> None:
    with contextlib.suppress(OSError):
        send(opening)
        last = b"\n"
        while data := os.read(0, 1 << 16):
            send(last := data)
        send(b"\n" * (not last.endswith(b"\n")) + address.END_OF_INPUT.encode() + b"\n")


def converse(found: DebugAddress, first_line: str = "") -> None:
    """Join the terminal to the prompt, until either end hangs up."""
    lines = [found.token, first_line] if found.token else []
    opening = b"".join(os.fsencode(line) + b"\n" for line in lines if line)
    hidden, start = address.TOKEN_PROMPT if found.token else b"", b""
    with _connection(found) as (send, receive):
        threading.Thread(target=_pass_input, args=(send, opening), name="monarch-input", daemon=True).start()
        with contextlib.suppress(ConnectionResetError):
            while data := receive():
                shown, hidden = data[len(hidden) :], hidden[len(data) :]
                start += data[: 256 - len(start)]
                # Some netcats outlive the connection for as long as their input is open.
                shown, goodbye, _ = shown.partition(address.GOODBYE)
                sys.stdout.buffer.write(shown)
                sys.stdout.buffer.flush()
                if goodbye:
                    break
    if not start.startswith(address.TOKEN_PROMPT) or start.startswith(address.TOKEN_PROMPT + address.REFUSAL[:12]):
        raise UsageError(f"{network.join_port(found.ip, found.port)} did not let you in.")


def debug(host: str | None = None, port: int | None = None) -> None:
    """Join the terminal to a debugger's prompt. By default, to the only one of yours."""
    converse(locate(None, host, port))
