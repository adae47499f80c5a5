"""The main function of a proc, which a fork server has just forked."""

from __future__ import annotations

import faulthandler
import importlib
import inspect
import io
import logging
import os
import signal
import socket
import sys
from functools import partial

from monarch_hpc import config
from monarch_hpc.runtime.base import imports, inheritance, system
from monarch_hpc.runtime.calls import tracebacks
from monarch_hpc.runtime.execution.replies import Replies
from monarch_hpc.runtime.messaging import codec
from monarch_hpc.runtime.pickling import children, main_module
from monarch_hpc.runtime.proc import gpus, quick_exit
from monarch_hpc.runtime.proc.proc import Proc
from monarch_hpc.runtime.protocol import wire


class _WatchedStream(io.TextIOWrapper):
    replies: Replies

    def write(self, text: str) -> int:
        self.replies.has_printed = True
        return super().write(text)


def run(launch: wire.Launch) -> None:
    spawn, proc = launch.spawn, Proc(launch)
    system.set_name(f"{spawn.name[:10]}/{launch.rank}")
    for name, fd in (("stdout", 1), ("stderr", 2)):
        file = open(fd, "wb", closefd=False)  # noqa: SIM115
        stream = _WatchedStream(file, "utf-8", "backslashreplace", line_buffering=True)
        stream.replies = proc.runtime.registry.replies
        for attribute in (name, f"__{name}__"):
            setattr(sys, attribute, stream)
    faulthandler.enable()
    quick_exit.prepare()
    system.keep_freed_memory()
    signal.signal(system.INTERRUPT_SIGNAL, proc.on_interrupt_signal)
    # Like the handler of last resort, this stands back once the program sets logging up itself.
    logging.getLogger().setLevel(logging.INFO)
    logging.lastResort.setLevel(logging.INFO)  # type: ignore[union-attr]
    config.configure(**spawn.settings)
    try:
        os.chdir(spawn.cwd)
    except OSError as refusal:
        lost = f"cannot enter {os.fsdecode(spawn.cwd)} ({refusal.strerror})"
        print(f"monarch: {lost}, so relative paths on this host start at {os.getcwd()}.", file=sys.stderr)
    os.environ.setdefault("WORKSPACE_DIR", system.default_workspace(launch.folder))
    if synced := system.synced_path(launch.folder):
        sys.path[:0] = synced
        os.environ["PYTHONPATH"] = os.pathsep.join([*synced, *filter(None, [os.environ.get("PYTHONPATH")])])
        importlib.invalidate_caches()  # The fork server may have found these folders missing.
    if spawn.script.snapshot:
        from monarch_hpc.runtime.snapshots import activation

        activation.in_proc(os.fsdecode(spawn.script.snapshot))

    gpus.assign(spawn.gpus[launch.rank % spawn.group.per_host], spawn.group.per_host)
    inheritance.note_environment(spawn.env_changes)
    main_module.install(spawn.script)
    children.Family(system.children_socket(launch.folder, spawn.group.name(launch.rank)), is_proc=True)

    proc.join()
    proc.serve(_set_up(launch))


def _set_up(launch: wire.Launch) -> wire.Raised | None:
    spawn = launch.spawn
    try:
        if spawn.python != system.VERSIONS:
            raise RuntimeError(
                f"The controller runs {spawn.python}, but {sys.executable} on {socket.gethostname()} runs "
                f"{system.VERSIONS}. Start the workers from the controller's environment."
            )
        if spawn.bind:
            system.bind_to(spawn.bind[launch.rank % spawn.group.per_host])
        if spawn.torch:
            imports.when_imported("torch", partial(inheritance.adopt_torch_settings, spawn.torch))
        if spawn.bootstrap and inspect.isawaitable(result := codec.loads(spawn.bootstrap)()):
            import asyncio

            async def finish() -> None:
                await result

            asyncio.run(finish())
    except Exception as error:
        return tracebacks.capture(error, f"{spawn.name}.bootstrap")
    return None
