"""Replacing the paths that a conda environment has built into its files."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Mapping
from typing import BinaryIO

_PLACEHOLDER = 255  # conda builds with a prefix this long, and pads what the real one leaves free with NULs.


class Relocation:
    def __init__(self, moves: Mapping[str, str]) -> None:
        self._moves = {os.fsencode(old): os.fsencode(new) for old, new in moves.items()}
        olds = b"|".join(map(re.escape, sorted(self._moves, key=len, reverse=True)))
        self._path = re.compile(rb"(?:%b)(?![\w.-])" % olds)
        self._string = re.compile(rb"(%b[^\0]*)(\0+)" % self._path.pattern)

    def _moved(self, text: bytes) -> bytes:
        return self._path.sub(lambda found: self._moves[found[0]], text)

    def of_link(self, target: str) -> str:
        return os.fsdecode(self._moved(path)) if self._path.match(path := os.fsencode(target)) else target

    def of_content(self, content: bytes) -> bytes:
        """In a binary file every byte must stay in its place, so only a C string with room for it gets the new path."""
        if b"\0" not in content:
            return self._moved(content)

        def replace(found: re.Match[bytes]) -> bytes:
            new, padding = self._moved(found[1]), sum(_PLACEHOLDER - len(old) for old in self._path.findall(found[1]))
            is_padded = len(found[2]) > padding
            fits = len(new) <= len(found[1]) + padding * is_padded
            return new.ljust(len(found[0]), b"\0") if fits and (is_padded or content[:4] == b"\x7fELF") else found[0]

        return self._string.sub(replace, content)

    def apply(self, file: BinaryIO) -> None:
        file.flush()
        if not file.tell():
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            content = mapped[:] if any(mapped.find(old) >= 0 for old in self._moves) else None
        if content:
            file.seek(0)
            file.write(self.of_content(content))
            file.truncate()
