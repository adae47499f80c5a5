"""A step as a Chrome trace, and as a snapshot for torch's memory viewer."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from monarch_hpc.simulator.cohorts import Cohort, TraceEvent
from monarch_hpc.simulator.command_history import Origin
from monarch_hpc.simulator.timeline import Step
from monarch_hpc.simulator.views.report import short_ranks

_MOST_FRAMES = 6


def device_name(cohort: Cohort, grouped: bool) -> str:
    return f"Device {cohort.ranks[0]}" + (f" [{short_ranks(cohort.ranks)}]" if grouped else "")


def chrome_trace(step: Step, grouped: bool, with_workers: bool) -> dict[str, Any]:
    events = list(_process(0, "Controller", step.controller))
    for cohort in step.cohorts if with_workers else []:
        pid = cohort.ranks[0] + 1
        events += _process(pid, device_name(cohort, grouped), cohort.events)
        peaks, finals = dict[int, int](), dict[int, int]()
        for change, level in cohort.levels():
            peaks[change.time], finals[change.time] = max(peaks.get(change.time, 0), level), level
        counter = {"name": "memory", "ph": "C", "cat": "memory", "pid": pid, "tid": 0}
        for time, peak in peaks.items():
            for level in dict.fromkeys((peak, finals[time])):
                events.append({**counter, "ts": time / 1e3, "args": {"allocated": level / 1e6}})
    return {"traceEvents": events}


def _process(pid: int, name: str, events: Sequence[TraceEvent]) -> Iterator[dict[str, Any]]:
    yield {"name": "process_name", "ph": "M", "pid": pid, "tid": 0, "args": {"name": name}}
    threads = {stream: index for index, stream in enumerate(sorted({event.stream for event in events}), 1)}
    for stream, tid in threads.items():
        yield {"name": "thread_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": stream[1]}}
    for event in events:
        when = {"ts": event.start / 1e3, "dur": (event.end - event.start) / 1e3}
        where = {"pid": pid, "tid": threads[event.stream]}
        yield {"name": event.name, "ph": "X", "cat": "compute", **when, **where, "args": _stack(event.origin)}


@functools.lru_cache(4096)
def _stack(origin: Origin) -> dict[str, str]:
    frames = origin.frames[-_MOST_FRAMES:]
    return {"line": origin.line, "stack": "\n".join(f"{file}:{line} in {name}" for file, line, name in frames)}


def memory_view(step: Step) -> dict[str, Any]:
    """Each cohort is a device, and each storage a segment of its own."""
    segments, traces = [], []
    for device, cohort in enumerate(step.cohorts):
        live: dict[Any, list[dict[str, Any]]] = {}
        trace, address = [], 1 << 20
        for change, _ in cohort.levels():
            if change.size > 0:
                block = {"addr": address, "size": change.size, "stream": 0, "frames": _frames(change.origin)}
                live.setdefault(change.storage, []).append(block)
                address += change.size
                blocks, actions = [block], ["segment_alloc", "alloc"]
            else:
                blocks, actions = live.pop(change.storage), ["free_requested", "free_completed", "segment_free"]
            trace += [{**one, "action": action, "time_us": change.time // 1000} for one in blocks for action in actions]
        traces.append(trace)
        segments += [_segment(device, block) for blocks in live.values() for block in blocks]
    return {"segments": segments, "device_traces": traces}


@functools.lru_cache(4096)
def _frames(origin: Origin) -> list[dict[str, Any]]:
    return [{"filename": file, "line": line, "name": name} for file, line, name in reversed(origin.frames)]


def _segment(device: int, block: dict[str, Any]) -> dict[str, Any]:
    size, common = block["size"], {"address": block["addr"], "frames": block["frames"]}
    sizes = dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size)
    blocks = [{**common, "size": size, "requested_size": size, "state": "active_allocated"}]
    return {**common, **sizes, "device": device, "stream": 0, "segment_type": "large", "blocks": blocks}
