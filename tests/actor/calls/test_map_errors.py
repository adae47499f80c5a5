"""An item's error comes in its place, and the rest of the map follows."""

import asyncio
import contextlib
import itertools
import os
import threading
from functools import partial

import pytest
from kit import AsyncProbe, fail, note, notes, probes
from shell import eventually

from monarch_hpc.actor import ActorError, SupervisionError

pytestmark = [pytest.mark.leak_check, pytest.mark.quick]

ERRORS = (ActorError, SupervisionError, TypeError, OSError)
BAD = partial(fail, KeyError("bad"))
ITEMS = [BAD, partial(int, 1), threading.Lock(), BAD, partial(int, 4), partial(int, 5), BAD]
OUTCOMES = ["ActorError", 1, "TypeError", "ActorError", 4, 5, "ActorError"]


def by_next(results):
    got = []
    while True:
        try:
            got.append(next(results))
        except StopIteration:
            return got
        except ERRORS as error:
            got.append(type(error).__name__)


def by_loops(results):
    got = []
    while True:
        try:
            for value in results:
                got.append(value)
            return got
        except ERRORS as error:
            got.append(type(error).__name__)


async def by_anext(results):
    got = []
    while True:
        try:
            got.append(await anext(results))
        except StopAsyncIteration:
            return got
        except ERRORS as error:
            got.append(type(error).__name__)


async def by_async_loops(results):
    got = []
    while True:
        try:
            async for value in results:
                got.append(value)
            return got
        except ERRORS as error:
            got.append(type(error).__name__)


def test_every_way_of_reading_goes_on_after_an_error():
    mesh = probes(gpus=2)
    readers = [
        by_next,
        by_loops,
        lambda results: by_next(iter(results)),
        lambda results: asyncio.run(by_anext(results)),
        lambda results: asyncio.run(by_anext(aiter(results))),
        lambda results: asyncio.run(by_async_loops(results)),
    ]
    for read in readers:
        assert read(mesh.run.map(ITEMS)) == OUTCOMES
        assert sorted(read(mesh.run.map(ITEMS, ordered=False)), key=str) == sorted(OUTCOMES, key=str)


def test_an_error_of_the_items_themselves_comes_last():
    def items():
        yield from (partial(int, number) for number in range(3))
        raise OSError("the list is cut short")

    assert by_next(probes(gpus=2).run.map(items())) == [0, 1, 2, "OSError"]


def test_endless_items_that_cannot_be_sent_are_read_lazily():
    with pytest.raises(TypeError, match="lock"):
        next(probes().run.map(itertools.repeat(threading.Lock())))


def test_a_death_costs_one_item_until_no_actor_is_left(faults):
    mesh, die = probes(gpus=2), partial(os._exit, 3)
    assert by_loops(mesh.run.map([int, die, int, int, int])) == [0, "SupervisionError", 0, 0, 0]
    assert by_loops(mesh.run.map([int, die, int, int])) == [0, *["SupervisionError"] * 3]


async def stay(log):
    note(log, "began")
    try:
        await asyncio.Event().wait()
    finally:
        note(log, "cancelled")


def test_breaking_out_or_dropping_the_results_cancels(tmp_path):
    mesh = probes(AsyncProbe, gpus=2)
    results = mesh.run.map([BAD, int, partial(stay, tmp_path / "left")])
    with pytest.raises(ActorError):
        list(results)
    for _ in results:
        eventually(lambda: notes(tmp_path / "left"))
        break
    eventually(lambda: notes(tmp_path / "left") == ["began", "cancelled"])
    assert list(results) == []

    async def fail_once_it_began():
        while not notes(tmp_path / "dropped"):
            await asyncio.sleep(0.01)
        BAD()

    with contextlib.suppress(ActorError):
        list(mesh.run.map([fail_once_it_began, partial(stay, tmp_path / "dropped")]))
    eventually(lambda: notes(tmp_path / "dropped") == ["began", "cancelled"])


def test_no_progress_bar_runs_on_after_an_error_or_the_last_result(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")

    def bars():
        return [one for one in threading.enumerate() if type(one).__module__.startswith("rich")]

    results = probes().run.map([int, BAD, int], progress=True)
    assert next(results) == 0 and bars()
    with pytest.raises(ActorError):
        next(results)
    eventually(lambda: not bars())
    assert next(results) == 0
    eventually(lambda: not bars())
    assert "3/3" in capsys.readouterr().err
