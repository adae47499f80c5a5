"""Addresses: which of this host's its peers can use, and how users spell them."""

from __future__ import annotations

import contextlib
import enum
import functools
import ipaddress
import math
import os
import re
import socket

from monarch_hpc.errors import UsageError


class AddrType(enum.Enum):
    """A family of IP addresses. `Default` allows both, and prefers IPv4."""

    Default = socket.AF_UNSPEC
    IPv4 = socket.AF_INET
    IPv6 = socket.AF_INET6


def is_routable(ip: str) -> bool:
    """Say whether `ip` can mean this host to another one."""
    address = ipaddress.ip_address(ip)
    return not (address.is_loopback or address.is_link_local or address.is_unspecified)


def resolve(host: str, kind: AddrType = AddrType.Default) -> list[str]:
    """Return the IP addresses of `host`, IPv4 first; none if the name is unknown."""
    try:
        found = socket.getaddrinfo(host, None, kind.value, socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]


def join_port(ip: str, port: int) -> str:
    """Return `ip:port`, or `[ip6]:port`."""
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def get_sockaddr(hostname: str, port: int) -> str:
    """Return `ip:port`, or `[ip6]:port`."""
    ips = resolve(hostname)
    if not ips:
        raise RuntimeError(f"Cannot resolve the host name {hostname!r}. Check it, or give an IP address.")
    return join_port(next(filter(is_routable, ips), ips[0]), port)


def own_ips(kind: AddrType = AddrType.Default) -> dict[str, str]:
    """Map each address of this host, IPv4 first, to its interface."""
    import psutil

    families = [AddrType.IPv4, AddrType.IPv6] if kind is AddrType.Default else [kind]
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        entry.address: name
        for family in families
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family.value and name in up
    }


def reachable_ip(interface: str | None = None, toward: str | None = None, kind: AddrType = AddrType.Default) -> str:
    """Return an address of this host that peers can use; loopback only if there is no other.

    Args:
        interface: Use this interface's address.
        toward: A peer's name or address. The answer is on the route to it.
    """
    own = own_ips(kind)
    if interface:
        ips = [ip for ip, name in own.items() if name == interface]
        if not ips:
            known = ", ".join(sorted(set(own.values())))
            raise UsageError(f"{socket.gethostname()} has no interface {interface!r} that is up. It has: {known}.")
        return next(filter(is_routable, ips), ips[0])
    choices = []
    for peer in filter(is_routable, resolve(toward, kind) if toward else []):
        family = socket.AF_INET6 if ":" in peer else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
            probe.connect((peer, 9))  # Connecting a datagram socket picks a route and sends nothing.
            choices.append(probe.getsockname()[0])
    choices += [ip for ip in resolve(socket.gethostname(), kind) if ip in own]
    return next(filter(is_routable, [*choices, *own]), "::1" if kind is AddrType.IPv6 else "127.0.0.1")


def listen(ip: str = "", port: int = 0) -> socket.socket:
    """Listen; by default on a free port, which is one of `$MONARCH_PORTS` (FIRST-LAST) where a site limits them."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    create = functools.partial(socket.create_server, family=family, dualstack_ipv6=ip == "::")
    if port:
        return create((ip, port))
    first, _, last = os.environ.get("MONARCH_PORTS", "0").partition("-")
    ports = range(int(first), int(last or first) + 1)
    start = int.from_bytes(os.urandom(2), "big")
    for step in range(len(ports)):
        with contextlib.suppress(OSError):
            return create((ip, ports[(start + step) % len(ports)]))
    raise OSError(f"No port from {ports[0]} to {ports[-1]} is free on {socket.gethostname()}. Allow a wider range.")


def reserve_port() -> int:
    """Return a port for a server that has yet to start, and that sets SO_REUSEADDR as ZeroMQ and torch do.

    A connection that the listening end closes first leaves the port in TIME_WAIT. So for a minute the kernel does not
    give it to another socket that asks for any port.
    """
    with listen() as listener:
        port = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
    return port


def interface_of(ip: str) -> str:
    """Return the name of this host's interface that has the address `ip`."""
    return own_ips()["127.0.0.1" if ip.startswith("127.") else ip]


def faster_interface(ip: str) -> str | None:
    """Name an interface that is up, has an address, and is faster than the one that has `ip`."""
    import psutil

    stats = psutil.net_if_stats()

    def speed(name: str) -> tuple[bool, int]:
        is_fabric = name.startswith(("ib", "hsn", "opa"))  # InfiniBand, Slingshot and Omni-Path.
        is_hardware = os.path.exists(f"/sys/class/net/{name}/device")  # A bridge or a tunnel claims any speed.
        return is_fabric, stats[name].speed * is_hardware

    own = own_ips()
    if ip not in own:
        return None
    best = max((name for address, name in own.items() if is_routable(address)), key=speed, default=own[ip])
    return best if speed(best) > (speed(own[ip])[0], stats[own[ip]].speed or math.inf) else None


def to_url(address: str) -> str:
    """Return the `tcp://host:port` or `ipc://path` that an address in any accepted spelling means."""
    text = address.strip()
    if found := re.fullmatch(r"tcp(?:://|!)(\[[0-9a-f:.]+\]|[\w.*-]+):([0-9]{1,5})", text, re.IGNORECASE):
        if int(found[2]) < 65536:
            return f"tcp://{found[1].lower()}:{int(found[2])}"
    elif found := re.fullmatch(r"(?:ipc://|unix!)([^\0\n]{1,107})", text, re.IGNORECASE):
        return f"ipc://{found[1]}"
    raise UsageError(f"{address!r} is not an address. Write tcp://HOST:PORT, or ipc://PATH of at most 107 characters.")
