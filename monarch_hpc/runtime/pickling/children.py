"""The script in a proc's own children, such as those of `multiprocessing` and DataLoader.

A child that `multiprocessing` spawns would run the script's top level again, and a script with no `__main__` guard
would then start procs without end. Instead the child asks its proc for each class or function that it meets, over a
socket in the host's private folder. So does a forked child, for what its proc had not got at the fork.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from typing import Any

from monarch_hpc.runtime.base import imports
from monarch_hpc.runtime.pickling import main_module, pickler
from monarch_hpc.runtime.pickling.namespaces import MAIN, process
from monarch_hpc.runtime.protocol import wire


class _CallOnLoad:
    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Family:
    """A proc and its descendants. Make it once the script is installed."""

    def __init__(self, socket_file: str, is_proc: bool) -> None:
        self._file, self._is_proc = socket_file, is_proc
        self._lock = threading.Lock()
        imports.when_imported("multiprocessing.spawn", self._replace_preparation)
        os.register_at_fork(before=self._listen, after_in_child=self._become_child)
        if not is_proc:
            self._become_child()

    def _replace_preparation(self, spawn: Any) -> None:
        usual = spawn.get_preparation_data

        def prepare(name: str) -> dict[str, Any]:
            data = usual(name)
            if not process.script or vars(sys.modules[MAIN]) is not process.script.values:
                return data
            self._listen()
            data = {key: value for key, value in data.items() if not key.startswith("init_main_from")}
            path = _CallOnLoad(spawn.prepare, {"sys_path": data["sys_path"]})  # The child must find this module first.
            return {"monarch": [path, _CallOnLoad(_join, wire.encode(main_module.describe()), self._file)], **data}

        spawn.get_preparation_data = prepare

    def _listen(self) -> None:
        if self._is_proc:
            with self._lock, contextlib.suppress(OSError):  # A child that needs the socket reports that it is missing.
                if not os.path.exists(self._file):
                    listener = socket.create_server(self._file, family=socket.AF_UNIX, backlog=1024)
                    threading.Thread(target=_serve, args=(listener,), name="monarch-children", daemon=True).start()

    def _become_child(self) -> None:
        self._is_proc = False
        process.fetch = main_module.fetching(self._ask)

    def _ask(self, address: str, module: str, name: str) -> Any:
        try:
            with socket.socket(socket.AF_UNIX) as proc, proc.makefile("rb") as answer:
                proc.connect(self._file)
                proc.sendall(wire.encode((module, name)))
                proc.shutdown(socket.SHUT_WR)
                data = answer.read()
        except OSError as error:
            return f"{module}.{name} cannot be had from this process's proc: {error}"
        return pickler.loads(data)


def _join(script: bytes, socket_file: str) -> None:
    main_module.install(wire.decode_as(script, type=wire.Script))
    Family(socket_file, is_proc=False)


def _serve(listener: socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError, *wire.Malformed):
            child = listener.accept()[0]
            with child, child.makefile("rb") as question:
                module, name = wire.decode_as(question.read())
                child.sendall(main_module.answer(module, name, lambda value, to: pickler.Pickler(to).dumps(value)))
                child.shutdown(socket.SHUT_WR)  # A child that was forked meanwhile holds this connection too.
