"""Spans of all procs on one timeline, in the Chrome trace format that Perfetto opens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from monarch_hpc.extension.inspection import InspectedProc, JobStats, Span


def _track_for(tracks: list[list[float]], began: float, ended: float) -> int:
    """Spans on a track must nest, and concurrent ones need not. Each track is the ends of its open spans."""
    for index in itertools.count():
        if index == len(tracks):
            tracks.append([])
        ends = tracks[index]
        while ends and ends[-1] <= began:
            ends.pop()
        if not ends or ends[-1] >= ended:
            ends.append(ended)
            break
    return index


def _events_of(proc: InspectedProc, pid: int, spans: list[Span], origin: float) -> Iterator[dict[str, Any]]:
    def metadata(name: str, tid: int, /, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}

    yield metadata("process_name", 0, name=f"{proc.label} ({proc.host.hostname})")
    yield metadata("process_sort_index", 0, sort_index=pid)
    tracks: dict[int, list[list[float]]] = {}
    tids: dict[tuple[int, int], int] = {}
    for kind, name, thread_key, began, ended in sorted(spans, key=lambda span: (span[3], -(span[4] or math.inf))):
        until = ended or max(proc.host.time, began)
        track = 0 if kind == "log" else _track_for(tracks.setdefault(thread_key, []), began, until)
        if (thread_key, track) not in tids:
            tids[thread_key, track] = len(tids) + 1
            yield metadata("thread_name", len(tids), name=proc.stats.inside.thread_names[thread_key])
        start = round((began - origin) * 1e6)
        event = {"name": name, "cat": kind, "pid": pid, "tid": tids[thread_key, track], "ts": start}
        if kind == "log":
            yield event | {"ph": "i", "s": "t"}
        else:
            args = {"actor": proc.stats.inside.thread_names[thread_key], **({} if ended else {"unfinished": True})}
            yield event | {"ph": "X", "dur": round((until - origin) * 1e6) - start, "args": args}


def events(job: JobStats) -> list[dict[str, Any]]:
    """Return the trace's events. Its time 0 is the start of the earliest span."""
    procs = [proc for proc in job.procs() if proc.stats.inside.spans]
    spans = [proc.spans() for proc in procs]
    origin = min((span[3] for own in spans for span in own), default=0)
    return [
        event
        for pid, pair in enumerate(zip(procs, spans, strict=True), 1)
        for event in _events_of(pair[0], pid, pair[1], origin)
    ]
