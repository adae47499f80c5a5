"""Whether NCCL may choose its own network interfaces. It prefers InfiniBand, which is often faster than ours."""

from __future__ import annotations

from monarch_hpc.extension import network

Interface = tuple[str, str]  # A name and an address.


def own_choice() -> list[Interface]:
    """Return what NCCL would use on this host: those named `ib*`, or else all but `lo` and `docker*`."""
    first_ips = {name: ip for ip, name in reversed(network.own_ips().items())}
    usable = [(name, ip) for name, ip in first_ips.items() if not name.startswith(("lo", "docker"))]
    return [(name, ip) for name, ip in usable if name.startswith("ib")] or usable


def can_connect(choices: list[list[Interface]]) -> bool:
    """They cannot if only some hosts have InfiniBand, or an address is private to its host, as a bridge's is."""
    ips = [ip for choice in choices for _, ip in choice]
    kinds = {name.startswith("ib") for choice in choices for name, _ in choice}
    return all(choices) and len(kinds) == 1 and len(set(ips)) == len(ips) and all(map(network.is_routable, ips))
