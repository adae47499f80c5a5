"""Taking a frame once, though it is sent twice: by a shortcut, which may lose it, and as a copy, which always comes."""

from __future__ import annotations


class Dedup:
    """One sender's numbered frames. Each method says whether the frame is new. They may come in any order."""

    def __init__(self) -> None:
        self._last_copy = -1
        self.ahead: set[int] = set()  # Taken, with the copy still to come.

    def by_shortcut(self, number: int) -> bool:
        if number <= self._last_copy:
            return False
        self.ahead.add(number)
        return True

    def as_copy(self, number: int) -> bool:
        self._last_copy = max(self._last_copy, number)
        is_new = number not in self.ahead
        self.ahead.discard(number)
        return is_new
