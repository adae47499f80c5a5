"""Ports that admit only the holders of a dial token, which travels over the authenticated link."""

from __future__ import annotations

import os
import socket

from monarch_hpc.runtime.base import network
from monarch_hpc.runtime.protocol import wire

SECRET_BYTES = 32


def place_of(host: str) -> str:
    """Return the name or IP at which a host's peers reach it."""
    url = wire.url_and_key(host)[0]
    return url.removeprefix("tcp://").rpartition(":")[0].strip("[]") if url.startswith("tcp://") else "127.0.0.1"


def listen_as(host: str) -> tuple[socket.socket, wire.DialToken]:
    """Listen where peers reach `host`, which is this one. The dial token has a new secret."""
    place = place_of(host)
    # Here a host's name may mean loopback, while peers know it by another address.
    listener = network.listen(place if place in network.resolve(place) or place == "localhost" else "")
    return listener, wire.DialToken(place, listener.getsockname()[1], os.urandom(SECRET_BYTES))
