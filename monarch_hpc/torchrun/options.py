"""What the flags of `monarch torchrun` mean, once they are checked."""

from __future__ import annotations

import math
import os
import re
import signal
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from monarch_hpc.components.meshes import parse_count
from monarch_hpc.components.options import parse_signal, parse_time
from monarch_hpc.errors import UsageError

T = TypeVar("T")

DEVICES = ("gpu", "xpu", "cpu", "auto")
BINDINGS = ("node", "socket", "exclusive", "core-complex")
_MOST_PER_NODE = 4096
_LARGE = 10**9 - 1


@dataclass(frozen=True)
class RankProgram:
    script: str
    args: tuple[str, ...]
    is_module: bool
    is_python: bool  # False with --no-python.


@dataclass(frozen=True)
class Streams:
    """The value of `--redirects` or `--tee`. Bit 1 is the standard output, and bit 2 the standard error."""

    default: int = 0
    by_local_rank: tuple[tuple[int, int], ...] = ()

    def has(self, local_rank: int, stream: int) -> bool:
        return bool(dict(self.by_local_rank).get(local_rank, self.default) & stream)


@dataclass(frozen=True)
class RunOptions:
    program: RankProgram
    nodes: tuple[int, int] | None  # The least and the most.
    nproc_per_node: int | str
    spares: int
    node_rank: int | None
    endpoint: str
    standalone: bool
    max_restarts: int
    role: str
    run_id: str  # Empty until the job's id is known.
    master_port: int
    log_dir: str
    redirects: Streams
    tee: Streams
    local_ranks_filter: frozenset[int]
    duplicate_filters: tuple[tuple[str, ...], tuple[str, ...]]
    signals_to_handle: tuple[signal.Signals, ...]
    shutdown_timeout: float
    virtual_local_rank: bool
    numa_binding: str
    hang_timeout: float
    hang_report: float
    warning: signal.Signals | None
    requeue: bool
    max_requeues: int
    preload: bool

    @property
    def signals(self) -> set[signal.Signals]:
        """All those that may tell the ranks to end."""
        return {*self.signals_to_handle, signal.SIGTERM, self.warning or signal.SIGTERM}


def _nodes(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    first = parse_count(least, "The number of nodes", 1)
    return first, parse_count(most, "The most nodes", first) if colon else first


def _nproc(text: str) -> int | str:
    if text.lower() in DEVICES:
        return text.lower()
    return parse_count(text, f"Unless it is one of {', '.join(DEVICES)}, it", 1, _MOST_PER_NODE)


def _streams(text: str) -> Streams:
    plain = "".join(text.split())
    if re.fullmatch("[0-3]", plain):
        return Streams(int(plain))
    if not re.fullmatch("([0-9]{1,4}:[0-3](,|$))+", plain):
        raise UsageError(f"{text!r} is not 0 (none), 1 (stdout), 2 (stderr), 3 (both), or pairs such as 0:1,1:2.")
    return Streams(0, tuple((int(rank), int(which)) for rank, which in re.findall("([0-9]+):(.)", plain)))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _ranks(text: str) -> frozenset[int]:
    return frozenset(parse_count(word, "A local rank", 0, _MOST_PER_NODE) for word in _words(text))


def _texts(text: str) -> tuple[str, ...]:
    return tuple(part.replace(",,", ",") for part in re.findall("(?:,,|[^,])+", text))


def _seconds(text: str) -> float:
    """As in torchrun's own flags, a bare number is in seconds."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text):
        return float(text)
    try:
        return parse_time(text)
    except UsageError:
        raise UsageError(f"{text!r} is not a time. Write seconds, H:MM:SS, or 90s, 10m or 1h30m.") from None


def _limit(text: str) -> float:
    return _seconds(text) or math.inf


def _binding(text: str) -> str:
    if (name := text.lower().replace("_", "-")) not in ("", *BINDINGS):
        raise UsageError(f"{text!r} is not one of {', '.join(BINDINGS)}.")
    return name


def _program(flags: Mapping[str, str], command: Sequence[str]) -> RankProgram:
    if not command:
        raise UsageError("Give the script to run, as in `monarch torchrun --nproc-per-node 2 train.py`.")
    is_module, is_other = (name in flags and "run-path" not in flags for name in ("module", "no-python"))
    if is_module and is_other:
        raise UsageError("-m runs a Python module, and --no-python runs no Python. Drop one.")
    return RankProgram(command[0], tuple(command[1:]), is_module, not is_other)


def parse(flags: Mapping[str, str], command: Sequence[str]) -> RunOptions:
    """Check the flags, which are given by their names with hyphens. A switch that is on may have any value."""

    def read(name: str, reader: Callable[[str], T], default: str = "") -> T:
        try:
            return reader(flags.get(name, default).strip())
        except UsageError as error:
            raise UsageError(f"--{name}: {error}") from None

    def count(name: str, default: str, most: int = _LARGE) -> int:
        return read(name, lambda text: parse_count(text, "It", 0, most), default)

    nodes = read("nnodes", _nodes) if "nnodes" in flags else (1, 1) if "standalone" in flags else None
    if "standalone" in flags and nodes and nodes[0] > 1:
        raise UsageError(f"--standalone is for one node. Drop it, or drop --nnodes {flags['nnodes']}.")
    warning = read("signal", parse_signal, "TERM") if "signal" in flags or "requeue" in flags else None
    log_dir = flags.get("log-dir", "")
    return RunOptions(
        nodes=(1, 1) if "standalone" in flags else nodes,
        nproc_per_node=read("nproc-per-node", _nproc, "1"),
        spares=count("spares", "0"),
        node_rank=count("node-rank", "") if flags.get("node-rank", "").strip() else None,
        endpoint=flags.get("rdzv-endpoint", ""),
        standalone="standalone" in flags,
        max_restarts=count("max-restarts", "0"),
        role=flags.get("role", "default"),
        run_id=str(uuid.uuid4()) if "standalone" in flags else flags.get("rdzv-id", ""),
        master_port=count("master-port", "0", 65535),
        log_dir=log_dir and os.path.abspath(os.path.expanduser(log_dir)),
        redirects=read("redirects", _streams, "0"),
        tee=read("tee", _streams, "0"),
        local_ranks_filter=read("local-ranks-filter", _ranks),
        duplicate_filters=(
            _texts(flags.get("duplicate-stdout-filters", "")),
            _texts(flags.get("duplicate-stderr-filters", "")),
        ),
        signals_to_handle=read(
            "signals-to-handle", lambda text: tuple(map(parse_signal, _words(text))), "TERM INT HUP QUIT"
        ),
        shutdown_timeout=read("shutdown-timeout", _seconds, os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")),
        virtual_local_rank="virtual-local-rank" in flags,
        numa_binding=read("numa-binding", _binding),
        hang_timeout=read("hang-timeout", _limit, "0"),
        hang_report=read("hang-report", _limit, "60"),
        warning=warning,
        requeue="requeue" in flags,
        max_requeues=count("max-requeues", "10"),
        preload="no-preload" not in flags,
        program=_program(flags, command),  # Last, since a flag whose value is missing has taken the script's name.
    )
