"""Telling the first cause of a failure from the errors that it brings about in the other ranks."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import textwrap
from collections.abc import Sequence
from pathlib import Path

from monarch_hpc.extension.encoding import format_ranks
from monarch_hpc.torchrun.messages import RankEvent

# What gloo, NCCL and the store say when another rank is gone, or never comes.
_ABOUT_A_PEER = re.compile(
    "gloo/transport|Gloo connect|Connection closed by peer|DistNetworkError|DistStoreError|ncclRemoteError"
    "|remote process exited|collective operation timeout|communicator was aborted|in monitoredBarrier"
)
_NEXT_IN_CHAIN = re.compile("\n(During handling of the above exception|The above exception was the direct cause)")
_ABORTED = 128 + signal.SIGABRT


def is_secondary(event: RankEvent) -> bool:
    """Say whether a rank has failed because it has lost another."""
    if event.traceback:
        return bool(_ABOUT_A_PEER.search(_NEXT_IN_CHAIN.split(event.traceback)[0]))
    was_killed = event.status > 128 and event.status != _ABORTED
    return not was_killed and bool(_ABOUT_A_PEER.search("\n".join(event.last_lines)))


def first_cause(failures: Sequence[RankEvent]) -> RankEvent:
    return next((event for event in failures if not is_secondary(event)), failures[0])


def _indented(text: str) -> str:
    return textwrap.indent(text.rstrip("\n"), "  ")


def _summary(event: RankEvent) -> str:
    return f"raised {own[:300]}" if (own := event.exception) else event.what


def report(failures: Sequence[RankEvent], finished: Sequence[int]) -> str:
    """Describe an attempt's failures, the first cause first.

    Args:
        finished: The ranks that had exited with status 0.
    """
    cause = first_cause(failures)
    lines = [f"rank {cause.rank} on {cause.hostname} {_summary(cause).rstrip('.')}."]
    if is_secondary(cause) and finished:
        lines[:0] = [f"{format_ranks(finished)} exited with status 0 while other ranks were still communicating."]
        lines[1] = f"So {lines[1]}"
    if cause.traceback:
        lines.append(_indented(cause.traceback))
    if cause.last_lines:
        lines += ["Its last output:", _indented("\n".join(cause.last_lines))]
    if cause.log and (cause.last_lines or cause.traceback):
        lines.append(f"All its output is in {cause.log}.")
    others: dict[str, set[int]] = {}
    for event in [event for event in failures if event.rank != cause.rank]:
        what = "in the same way" if _summary(event) == _summary(cause) else f"too: {_summary(event)}"
        others.setdefault("after that, for lack of a peer" if is_secondary(event) else what, set()).add(event.rank)
    lines += [f"{format_ranks(ranks).capitalize()} failed {what}." for what, ranks in list(others.items())[:3]]
    return "\n".join(lines)


def pass_up(cause: RankEvent) -> None:
    """Copy the cause's error file to this process's own, where a scheduler such as TorchX's looks for it."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            content = json.loads(cause.error_file or cause.record())
            content["message"]["errorCode"] = cause.status
            Path(path).write_text(json.dumps(content))
