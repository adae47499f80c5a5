"""Meshes as tables, for notebooks. Showing one sends nothing and waits for nothing."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from html import escape
from typing import Any

from monarch_hpc.actor import ActorMesh, HostMesh, ProcMesh, ValueMesh
from monarch_hpc.runtime.calls.future import Future
from monarch_hpc.shape import Point

_ROWS = 32
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxdict = _short.maxlist = _short.maxtuple = 16

Columns = dict[str, Callable[[int], str]]  # Each takes a rank of the whole mesh, of which a view has only some.


def _known(future: Future[Any]) -> Any:
    return future._result() if future.done() and not future.exception() else None


def _state(ending: Any) -> str:
    return "live" if not ending else "stopped" if ending.orderly else "failed"


def _columns(mesh: HostMesh | ProcMesh | ActorMesh[Any] | ValueMesh[Any]) -> Columns:
    if isinstance(mesh, ValueMesh):
        return {"value": lambda rank: _short.repr(mesh.get(mesh._shape.ndslice.index(rank)))}
    if isinstance(mesh, ActorMesh):
        remote = mesh._remote
        return {"host": remote.membership.group.hostname, "state": lambda rank: _state(remote.ended.get(rank))}
    if isinstance(mesh, HostMesh):
        hosts = _known(mesh._shared.hosts)
        columns: Columns = {"host": lambda rank: hosts[rank].hostname, "state": lambda rank: _state(hosts[rank].lost)}
        return columns if hosts else {}
    if not (procs := _known(mesh._procs)):
        return {}
    columns = {"host": procs.group.hostname}
    return columns | ({"state": lambda rank: _state(procs.owned.membership.ended.get(rank))} if procs.owned else {})


def html(mesh: HostMesh | ProcMesh | ActorMesh[Any] | ValueMesh[Any]) -> str:
    def row(tag: str, cells: list[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    columns, count = _columns(mesh), len(mesh)
    rows = [
        row("td", [index, *Point(index, mesh.extent).values(), *(cell(rank) for cell in columns.values())])
        for index, rank in zip(range(_ROWS), mesh._shape.ndslice, strict=False)
    ]
    title = f"ValueMesh({mesh.extent})" if isinstance(mesh, ValueMesh) else repr(mesh)
    more = f"<p>... and {count - _ROWS:,} more</p>" if count > _ROWS else ""
    head = row("th", ["rank", *mesh.extent, *columns])
    return (
        f"<p><code>{escape(title)}</code></p><table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>{more}"
    )
