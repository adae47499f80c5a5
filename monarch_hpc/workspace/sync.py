"""`sync_workspace`: the sender's side of the conversation with each host's `Receiver`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from monarch_hpc.actor import ActorError, HostMesh, ProcMesh
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import meshes
from monarch_hpc.extension.futures import Background, Future, wait
from monarch_hpc.shape import Shape, Slice
from monarch_hpc.workspace import manifest, reloading
from monarch_hpc.workspace.description import Workspace, remote_of
from monarch_hpc.workspace.manifest import Part
from monarch_hpc.workspace.receiver import CONDA, WORKSPACE, Receiver, SyncRequest

_IN_FLIGHT = 3
_one_at_a_time = threading.Lock()


def _editables(prefix: str) -> Iterator[Part]:
    """Yield the folder of each package that `pip install -e` has put in an environment."""
    for record in sorted({path.resolve() for path in Path(prefix).glob("lib/*/site-packages/*/direct_url.json")}):
        with contextlib.suppress(ValueError, KeyError):
            facts = json.loads(record.read_bytes())
            url = urlparse(facts["url"])
            if facts["dir_info"]["editable"] and url.scheme == "file" and os.path.isdir(unquote(url.path)):
                name = re.split(r"-|\.dist-info", record.parent.name)[0]
                yield Part(os.path.abspath(unquote(url.path)), f"__editable__.{name}")


def _requests(workspace: Workspace, conda: bool) -> list[SyncRequest]:
    id, parts = os.urandom(8).hex(), workspace.parts()
    if not conda:
        return [SyncRequest(id, WORKSPACE, parts, {})]
    if not workspace.env:
        raise UsageError("conda=True needs an environment, but this Workspace has env=None. Leave env out.")
    prefix = workspace.env.prefix()
    moves = {prefix: (CONDA, ""), os.path.realpath(prefix): (CONDA, "")}
    for editable in _editables(prefix):
        if (remote := remote_of(editable.source, parts)) is None:
            parts.append(editable)
        moves[editable.source] = (WORKSPACE, editable.remote if remote is None else remote)
    return [SyncRequest(id, WORKSPACE, parts, {}), SyncRequest(id, CONDA, [Part(prefix, "")], moves)]


def _claim(receivers: Any, request: SyncRequest, theirs: list[list[int]]) -> None:
    """Device numbers differ between the hosts of a shared file system, so a mark must tell a source from its copy."""
    marks = []
    with contextlib.ExitStack() as stack:
        for index, part in enumerate(request.parts):
            inode, mark = os.stat(part.source).st_ino, ""
            if any(inodes[index] == inode for inodes in theirs):
                with contextlib.suppress(OSError):  # In a folder that cannot be written, the inode alone decides.
                    mark = stack.enter_context(tempfile.NamedTemporaryFile(dir=part.source, prefix=".monarch-")).name
            marks.append((inode, os.path.basename(mark)))
        wait(receivers.claim.call(request, marks))


def _mirror(receivers: Any, request: SyncRequest, report: reloading.SyncReport) -> None:
    inodes = receivers.inodes.call(request)
    files = manifest.scan(request.parts)  # Meanwhile the receivers start.
    _claim(receivers, request, wait(inodes).values())
    try:
        needed = set().union(*wait(receivers.plan.call(files.entries)).values())
        sent: deque[Future[Any]] = deque()
        for batch in manifest.batches(files, needed):
            sent.append(receivers.write.call(batch))
            if len(sent) > _IN_FLIGHT:
                wait(sent.popleft())
        for written in sent:
            wait(written)
    finally:
        folders = report.import_path if request.variable == WORKSPACE else []
        report.changed[request.variable] = set().union(*wait(receivers.finish.call(folders)).values())


def _no_preload() -> None:
    """Procs with a bootstrap start without torch, which a receiver has no use for."""


def _sync(mesh: HostMesh | ProcMesh, requests: list[SyncRequest], folders: list[str], auto_reload: bool) -> None:
    with _one_at_a_time, contextlib.ExitStack() as stack:
        procs = mesh
        if isinstance(procs, HostMesh):
            procs = procs.spawn_procs(name="sync", bootstrap=_no_preload)
            stack.callback(procs.stop)
            # On a host that cannot see our directory they would say so, at every sync.
            meshes.set_forwarding(procs, False)
        group = meshes.group_of(procs)
        firsts = Shape(["hosts"], Slice(offset=0, sizes=[len(group.hosts)], strides=[group.per_host]))
        receivers = meshes.spawn_system_actor(meshes.mesh_of(group, firsts), "sync", Receiver)
        stack.callback(lambda: receivers.stop().exception())
        report = reloading.SyncReport(set(group.hosts), {}, [part.source for part in requests[0].parts], folders, False)
        try:
            for request in requests:
                _mirror(receivers, request, report)
            report.auto_reload = auto_reload
        except ActorError as error:
            raise error.exception if isinstance(error.exception, UsageError) else error from None
        finally:  # After a failure too, procs must know what has changed, for a later reload.
            stack.close()
            reloading.refresh_owned(report)


def start(mesh: HostMesh | ProcMesh, workspace: Workspace, conda: bool, auto_reload: bool) -> Future[None]:
    if not meshes.is_original(mesh):
        raise RuntimeError("Only the original handle of a mesh can sync a workspace, not a view or a received copy.")
    if not isinstance(workspace, Workspace):
        raise TypeError(f"sync_workspace takes a Workspace, as in Workspace(dirs=['src']), not {workspace!r}.")
    requests, folders = _requests(workspace, conda), workspace.import_path()
    return Background("the workspace to be synced.", lambda: _sync(mesh, requests, folders, auto_reload))
