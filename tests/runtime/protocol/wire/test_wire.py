"""What the bytes of messages promise, and what the protocols may import."""

import ast
import re
from pathlib import Path

import msgspec
import pytest

from monarch_hpc.runtime import protocol
from monarch_hpc.runtime.protocol import stats, wire

pytestmark = pytest.mark.quick

MESSAGES = wire.Message.__subclasses__()


def test_no_name_starts_with_that_of_a_message_that_may_overtake():
    prefixes = tuple(kind.__name__ for kind in wire.OVERTAKING)
    assert {kind for kind in MESSAGES if kind.__name__.startswith(prefixes)} == wire.OVERTAKING


def test_a_frame_shows_whether_it_may_overtake():
    """From 15 fields on, an array's header is longer, and the tag is no longer where it is looked for."""
    frames = {kind: wire.encode(kind(*[1] * len(kind.__struct_fields__))) for kind in MESSAGES}
    assert {kind for kind, frame in frames.items() if wire.may_overtake(frame)} == wire.OVERTAKING


def test_the_public_list_has_every_message_and_part():
    kinds = MESSAGES + wire.MessagePart.__subclasses__()
    assert [kind for kind in kinds if getattr(wire, kind.__name__, None) is not kind] == []


def test_the_greeting_and_the_refusal_are_those_of_every_version():
    hello = wire.Hello(7, ["host"], True, wire.Timeouts(1, 2, 3, 4), "beside")
    assert wire.decode_as(wire.encode(hello)) == ["Hello", 7, ["host"], True, [1, 2, 3, 4], "beside"]
    assert wire.decode_as(wire.encode(wire.Bye("why", True))) == ["Bye", "why", True]


def test_stats_keep_the_keys_of_saved_stacks():
    inside = {
        "threads": [{"name": "main", "frames": [["train.py", 3, "step"]]}],
        "actors": [{"name": "trainer", "queued": 1, "calls": 2, "running": [["step", 0.5]]}],
        "gpu_bytes": 8,
        "lanes": ["main"],
        "spans": "",
    }
    proc = {"name": "g.0", "mesh": "procs", "rank": 0, "pid": 9, "cpu_seconds": 1.5, "memory_bytes": 4}
    saved = {"hostname": "node1", "time": 1.0, "procs": [{**proc, "inside": inside, "trouble": ""}], "neighbours": []}
    loaded = msgspec.json.decode(msgspec.json.encode(saved), type=stats.HostStats)
    inside["stands_for"] = []  # Stacks that were saved without it still load.
    assert msgspec.json.decode(msgspec.json.encode(loaded)) == saved


def test_the_protocols_import_no_socket_thread_or_clock():
    pure = r"__future__|collections(\.abc)?|functools|re|heapq|itertools|math|typing|msgspec|"
    pure += r"monarch_hpc\.(shape|runtime\.protocol.*)"
    imported = set()
    for file in Path(protocol.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert "msgspec" in imported
    assert [name for name in imported if not re.fullmatch(pure, name)] == []
