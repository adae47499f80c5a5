"""The main function of a controller's own daemon."""

from __future__ import annotations

import gc
import importlib
import os
import sys


def main() -> None:
    """Import what the daemon and its first fork server both need, and then let each import the rest."""
    gc.disable()
    from monarch_hpc.runtime.base import daemon_process, system
    from monarch_hpc.runtime.daemon.preforked import PreforkedServer

    importlib.import_module("monarch_hpc.runtime.sockets.loop")
    if not (preforked := PreforkedServer()).pid:
        return preforked.serve()
    from monarch_hpc.runtime.daemon.daemon import Daemon

    gc.enable()
    system.set_name("monarch-daemon")
    if not (arguments := daemon_process.hear_arguments()):
        preforked.kill()
        return preforked.wait()
    folder, host, url, key_file, log_dir = arguments
    preforked.channel.send(os.fsencode(folder))
    daemon = Daemon([url], key_file, log_dir=log_dir, folder=folder)
    daemon.serve_controller(host, sys.stdin.fileno(), preforked)
    os._exit(0)
