"""Workers that are started by hand, and attaching to them."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from monarch_hpc import config
from monarch_hpc.actor.procs.host_mesh import HostMesh, mesh_over, reach
from monarch_hpc.errors import UsageError
from monarch_hpc.runtime.base import keys, network
from monarch_hpc.runtime.base.future import Background, Future, finished
from monarch_hpc.runtime.calls import context
from monarch_hpc.shape import Shape


def enable_transport(transport: str) -> None:
    """Choose where this controller's own daemon listens: "ipc", "tcp" or an address. Call it before any other use.

    Other controllers need "tcp" to reach this one's meshes from another machine. Workers never need it.
    """
    wanted = config.keys.checked("default_transport", transport)
    wanted = wanted if wanted in ("ipc", "tcp") else network.to_url(transport)
    if context.started and wanted != (used := config.current["default_transport"]):
        raise RuntimeError(f"The transport is already {used}, and cannot become {wanted}. Call enable_transport first.")
    config.configure(default_transport=wanted)


def _key_file(ca: str, private_key: str | Path | None) -> str | Path | None:
    if ca != "trust_all_connections":
        raise UsageError('Certificates are not used: pass ca="trust_all_connections". Peers still need the same key.')
    if not isinstance(private_key, str | Path | None):
        raise UsageError("private_key is the path of a key file. Leave it out to use your own key.")
    return private_key


def attach_to_workers(
    *,
    workers: Sequence[str | Future[str]],
    ca: str,
    private_key: str | Path | None = None,
    name: str | None = None,
) -> HostMesh:
    """Return a mesh of the workers at these addresses, which need not be up yet."""
    key_file = _key_file(ca, private_key)
    if isinstance(workers, str) or not workers:
        raise UsageError(f"workers is a list of at least one address, not {workers!r}.")
    places, shape = list(workers), Shape.of({"hosts": len(workers)})
    if all(isinstance(place, str) for place in places):
        return mesh_over(shape, finished(reach(map(str, places), key_file)))
    urls = (place if isinstance(place, str) else place.get() for place in places)
    return mesh_over(shape, Background("the addresses of the workers.", lambda: reach(urls, key_file)))


def serve(address: str, key_file: str | Path | None = None, idle_timeout: float | None = None) -> None:
    """Be the daemon of this host until it is shut down, gets SIGTERM or has been idle for so long."""
    from monarch_hpc.runtime.daemon.daemon import Daemon

    url, why = network.to_url(address), "bounce"
    while why == "bounce":
        daemon = Daemon([url], key_file or keys.user_key(), idle_timeout=idle_timeout)
        if threading.current_thread() is threading.main_thread():
            daemon.on_signal(signal.SIGTERM, partial(daemon.stop, "SIGTERM"))
        url, why = daemon.url, daemon.serve()


def run_worker_loop_until_shutdown(*, address: str, ca: str, private_key: str | Path | None = None) -> None:
    """Serve this host until a controller shuts it down."""
    serve(address, _key_file(ca, private_key))


def run_worker_loop_forever(*, address: str, ca: str, private_key: str | Path | None = None) -> NoReturn:
    """Serve this host, and exit when a controller shuts it down."""
    serve(address, _key_file(ca, private_key))
    sys.exit(0)


def start_worker_loop_forever(*, address: str, ca: str, private_key: str | Path | None = None) -> Future[None]:
    """Serve this host on a thread. The future is done when a controller has shut it down."""
    key_file = _key_file(ca, private_key)
    return Background(f"the worker at {network.to_url(address)} to be shut down.", lambda: serve(address, key_file))
