"""Gives each task its key, finds the results that earlier runs have kept, and keeps new ones."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from monarch_hpc.extension import encoding, process
from monarch_hpc.pool.results.journal import ResultLog
from monarch_hpc.pool.results.keys import Digester
from monarch_hpc.pool.results.sources import Sources
from monarch_hpc.pool.task import CommandRun, Task

_REMEMBERED = 256


class _StoringPickler(cloudpickle.Pickler):
    """A class of the script is kept by name, so that the next run gets instances of its own."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__" and encoding.global_of(value):
            return NotImplemented
        return super().reducer_override(value)


def _stored(task: Task, value: Any) -> bytes:
    if task.options.is_command:  # As plain tuples, which name no class.
        value = list(map(tuple, value)) if task.options.has_ranks else tuple(value)
    elif type(value) not in encoding.ATOMS:
        _StoringPickler(file := io.BytesIO(), 5).dump(value)
        return file.getvalue()
    return pickle.dumps(value, 5)


def _restored(task: Task, data: bytes) -> Any:
    value = pickle.loads(data)
    if task.options.is_command:
        return [CommandRun(*run) for run in value] if task.options.has_ranks else CommandRun(*value)
    return value


class KeptResults:
    def __init__(self, folder: str | os.PathLike[str], rerun: bool, setup: object) -> None:
        """`setup` is the workers' initializer with its arguments, on which every result may depend."""
        self._folder, self._rerun, self._sources = Path(folder).expanduser().absolute(), rerun, Sources()
        self._setup = Digester(self._sources).digest(setup)
        self._journal = ResultLog(self._folder)
        self._functions: dict[int, tuple[object, bytes]] = {}  # By the id of the snapshot, which is held.
        self._digester: tuple[object, Digester] = None, Digester(self._sources)  # With the prelude that it holds for.
        self._edited = False
        self._seen: Counter[bytes] = Counter()

    def key(self, task: Task) -> bytes:
        """Call this as the task is submitted. It leaves out the results that the task waits for."""
        try:
            return self._key(task)
        except (RecursionError, pickle.PicklingError):
            process.say(f"monarch: the task {task} will run each time, since its arguments are nested too deeply.")
            return os.urandom(16)

    def _key(self, task: Task) -> bytes:
        function, args, kwargs = task.call
        ranks = b"%d" % (task.needs.ranks * task.options.has_ranks)
        if task.options.is_command:
            words = b"".join(b"%s\0" % os.fsencode(word) for word in args)
            return hashlib.sha256(b"\0".join([b"command", ranks, words, *self._sources.of_command(args)])).digest()
        if not (known := self._functions.get(id(task.function))):
            if len(self._functions) >= _REMEMBERED:
                self._functions.clear()
            known = self._functions[id(task.function)] = task.function, Digester(self._sources).digest(function)
        if isinstance(task.arguments, list):
            arguments = ascii(
                [hex(value) if type(value) is int else value for value in args] + [*map(type, args)]
            ).encode()
        else:
            prelude, digester = self._digester
            if task.arguments.wire[0] is not prelude:
                self._digester = task.arguments.wire[0], (digester := Digester(self._sources))
            arguments = digester.digest((args, kwargs))
        return hashlib.sha256(b"".join([self._setup, known[1], ranks, b" ", arguments])).digest()

    def find(self, task: Task, awaited: Sequence[Any]) -> tuple[Any] | None:
        """Complete its key, and return its result if that is kept. Equal tasks are told apart by their order."""
        key = hashlib.sha256(task.key + Digester(self._sources).digest(list(awaited))).digest() if awaited else task.key
        self._seen[key] += 1
        task.key = hashlib.sha256(b"%s%d" % (key, self._seen[key])).digest()[:16]
        if self._rerun and task.key in self._journal:  # Or it would come back if this run were interrupted.
            self._journal.append([(task.key, b"")])
        elif data := self._journal.take(task.key):
            try:
                return (_restored(task, data),)
            except Exception as error:
                process.say(f"monarch: the task {task} runs again, since its result cannot be loaded: {error!r}")
        return None

    def keep(self, results: Sequence[tuple[Task, Any]]) -> None:
        if not self._edited and (path := self._sources.changed()):
            self._edited = True
            process.say(f"monarch: {path} has changed during this run, so no more results are kept.")
        if self._edited:  # They may come from the old code or the new.
            return
        records = []
        for task, value in results:
            try:
                records.append((task.key, _stored(task, value)))
            except Exception as error:
                process.say(f"monarch: the result of the task {task} cannot be kept: {error!r}")
        self._journal.append(records)
        self.check()

    def check(self) -> None:
        if self._journal.error:
            raise BrokenExecutor(
                f"Cannot keep results in {self._folder}: {self._journal.error}. Those that were kept before are "
                "intact. Make room there, and run this again."
            )

    def close(self, reused: int) -> None:
        self._journal.close()
        self._functions.clear()
        if reused:
            process.say(f"monarch: reused {reused} result{'s' * (reused > 1)} from {self._folder}.")
