"""Meshes as tables, for notebooks. Showing one sends nothing and waits for nothing."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from html import escape
from typing import Any

from monarch_hpc.actor import ActorMesh, HostMesh, ProcMesh, ValueMesh
from monarch_hpc.extension import meshes
from monarch_hpc.shape import Point, shape_of

_ROWS = 32

Columns = dict[str, Callable[[int], str]]  # Each takes a rank of the whole mesh, of which a view has only some.


def _shorten(value: Any) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 200
    short.maxdict = short.maxlist = short.maxtuple = 16
    return short.repr(value)


def _state(reason: meshes.ExitReason | None) -> str:
    return "live" if not reason else "stopped" if reason.orderly else "failed"


def _columns(mesh: HostMesh | ProcMesh | ActorMesh[Any] | ValueMesh[Any]) -> Columns:
    if isinstance(mesh, ValueMesh):
        return {"value": lambda rank: _shorten(mesh.get(shape_of(mesh).ndslice.index(rank)))}
    hostname, exit_reason = meshes.known_of_ranks(mesh)
    columns: Columns = {"host": hostname} if hostname else {}
    return columns | ({"state": lambda rank: _state(exit_reason(rank))} if exit_reason else {})


def html(mesh: HostMesh | ProcMesh | ActorMesh[Any] | ValueMesh[Any]) -> str:
    def row(tag: str, cells: list[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    columns, count = _columns(mesh), len(mesh)
    rows = [
        row("td", [index, *Point(index, mesh.extent).values(), *(cell(rank) for cell in columns.values())])
        for index, rank in zip(range(_ROWS), shape_of(mesh).ndslice, strict=False)
    ]
    title = f"ValueMesh({mesh.extent})" if isinstance(mesh, ValueMesh) else repr(mesh)
    more = f"<p>... and {count - _ROWS:,} more</p>" if count > _ROWS else ""
    head = row("th", ["rank", *mesh.extent, *columns])
    table = f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>"
    return f"<p><code>{escape(title)}</code></p>{table}{more}"
