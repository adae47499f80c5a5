"""The daemon that a controller starts on its own machine, and which ends when the controller lets go of it."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess

from monarch_hpc import config
from monarch_hpc.runtime.base import keys, network, system
from monarch_hpc.runtime.base.daemon_process import head_start
from monarch_hpc.runtime.messaging.messenger import Messenger
from monarch_hpc.runtime.protocol import wire


class OwnDaemon:
    def __init__(self) -> None:
        self.folder = system.private_folder()
        url, key_file = self._listening_place()
        self.host, arguments = wire.host_at(url, key_file), (url, key_file or str(keys.user_key()))
        self._child = head_start.take()
        self._process = self._child.process
        self._child.tell(self.folder, self.host, *arguments, os.environ.get("MONARCH_LOG_DIR"))

    @property
    def is_let_go(self) -> bool:
        return self._child.is_let_go

    def _listening_place(self) -> tuple[str, str]:
        """Return the daemon's URL and key. The empty key is the user's, which other hosts can read too."""
        transport = config.current["default_transport"]
        if transport == "ipc":
            keys.make_key(key_file := f"{self.folder}/key")
            return f"ipc://{self.folder}/link", key_file
        url = f"tcp://{network.join_port(network.reachable_ip(), 0)}" if transport == "tcp" else transport
        url = network.to_url(url)
        if url.endswith(":0"):
            url = url[:-1] + str(network.reserve_port())
        return url, ""

    def watch(self, messenger: Messenger) -> None:
        def check() -> None:
            if (status := self._process.poll()) is not None:
                text = f"cannot be reached, because this controller's own daemon has died (status {status})."
                messenger.lose_daemon(wire.ExitReason("daemon", text))

        messenger.is_daemon_alive = lambda: self._process.poll() is None
        messenger.soon(lambda: messenger.timers.every(0.25, check))

    def stop(self) -> None:
        self._child.let_go()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self._process.wait(10)
            shutil.rmtree(self.folder, ignore_errors=True)
