"""Puts a row's values into a command. A value stays within its word, and stays text even in a line for `sh -c`."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Callable, Sequence
from operator import itemgetter

from monarch_hpc.errors import UsageError
from monarch_hpc.pool.commands.inputs import Row, spelling

_NAME = r"[^{}$\n]{0,100}"
_FIELD = re.compile(rf"\{{\{{({_NAME})\}}\}}|(?<!\$)\{{({_NAME})\}}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_IS_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII).fullmatch
# Here-documents, comments and backticks have rules of their own, and another shell would read the value again.
_IS_BEYOND_US = re.compile(r"<<|`|(^|\s)#|\b(eval|ssh|su|(ba|da|z|k)?sh +-\w*c\w*)\s|\| *(ba|da|z|k)?sh\b").search
# GNU parallel's parts of a path.
_OF_A_PATH: dict[str, Callable[[str], str]] = {
    "": str,
    ".": lambda path: os.path.splitext(path)[0],
    "/": os.path.basename,
    "//": lambda path: os.path.dirname(path) or ".",
    "/.": lambda path: os.path.splitext(os.path.basename(path))[0],
}
Field = Callable[[Row], str]  # The row ends with the task's number.


def names_in(words: Sequence[str]) -> set[str]:
    """Return the spellings of what may be names of columns."""
    return {spelling(found[2]) for word in words for found in _FIELD.finditer(word) if found[2]}


def _open_quote(code: str) -> str:
    """Return the quote that is open at the end of some shell code. Within `$(`, quoting starts afresh."""
    levels = [""]
    for token in re.finditer(r"""\\?'|\\.|\$\(|["()]""", code, re.DOTALL):
        text, quote = token[0], levels[-1]
        if quote == "'":
            levels[-1] = "" if text.endswith("'") else quote
        elif text == '"' or (text == "'" and not quote):
            levels[-1] = "" if quote else text
        elif text == "$(" or (text == "(" and not quote):
            levels.append("")
        elif text == ")" and not quote and len(levels) > 1:
            levels.pop()
    return levels[-1]


def _script_among(words: Sequence[str]) -> int | None:
    """Return the place of the line for `sh -c`, unless that is just a value, which is then meant as code."""
    shell = next((index for index, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    has_line = False
    for index in range(shell + 1, len(words)):
        if words[index].startswith(("-", "+")):
            has_line |= bool(re.fullmatch("-[A-Za-z]*c[A-Za-z]*", words[index]))
        elif not re.fullmatch("[-+][A-Za-z]*[oO][A-Za-z]*", words[index - 1]):
            return index if has_line and not _FIELD.fullmatch(words[index]) else None
    return None


def _in_shell(parts: Sequence[str | Field], row: Row) -> str:
    """A value that the shell would read as code goes into a variable, and the shell never reads a variable as code."""
    variables, code = list[str](), ""
    for part in parts:
        if isinstance(part, str) or _IS_PLAIN(part(row)):
            code += part if isinstance(part, str) else part(row)
        elif code.endswith("\\") or _IS_BEYOND_US(" ".join(text for text in parts if isinstance(text, str))):
            raise UsageError(
                f"The value {part(row)[:60]!r} might be read as code in this line for the shell. "
                'Write "$1" in the line, and pass the value after it, as in: sh -c \'... "$1"\' sh {}'
            )
        else:
            variables.append(f"monarch_{len(variables)}={shlex.quote(part(row))}; ")
            quote = _open_quote(code)
            code += f'{quote}"${{monarch_{len(variables) - 1}}}"{quote}'
    return "".join(variables) + code


class Template:
    def __init__(self, words: Sequence[str], columns: Row) -> None:
        self._columns = {spelling(name): index for index, name in enumerate(columns)}
        self._names, self._has_value = columns, False
        self._words = [self._parts(word) for word in words]
        if not self._has_value:
            if len(columns) > 1:
                raise UsageError(f"The command names no column. Write one in braces, such as {{{columns[0]}}}.")
            self._words.append([itemgetter(0)])
        self._script = _script_among(words)

    @property
    def program(self) -> str:
        """The command's first word, if that is the same for all rows."""
        parts = self._words[0]
        return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else ""

    def _field(self, name: str) -> Field | None:
        if spelling(name) in self._columns:
            return itemgetter(self._columns[spelling(name)])
        if name in _OF_A_PATH and len(self._names) <= 1:
            return lambda row: _OF_A_PATH[name](row[0])
        return itemgetter(-1) if name == "#" else None

    def _is_meant_as_column(self, name: str) -> bool:
        return bool(re.fullmatch(r"[^\W\d][\w-]*|", name) or difflib.get_close_matches(name, self._names, 1, 0.8))

    def _parts(self, word: str) -> list[str | Field]:
        """Braces that name nothing stay as they are, as in JSON or awk."""
        parts: list[str | Field] = []
        end = 0
        for found in _FIELD.finditer(word):
            escaped, name = found.groups()
            if field := self._field(escaped if name is None else name):
                parts += [word[end : found.start()], f"{{{escaped}}}" if name is None else field]
                end, self._has_value = found.end(), self._has_value or name not in (None, "#")
            elif name is None and self._names and escaped.isidentifier():
                parts += [word[end : found.start()], f"{{{escaped}}}"]
                end = found.end()
            elif name is not None and self._names and self._is_meant_as_column(name):
                nearest = difflib.get_close_matches(name, self._names, 1, 0)[0]
                raise UsageError(
                    f"The table has no column {{{name}}}. Did you mean {{{nearest}}}? "
                    f"It has: {', '.join(self._names)}. For the braces themselves, write {{{{{name}}}}}."
                )
        return [part for part in [*parts, word[end:]] if part] or [""]

    def fill(self, row: Row, number: int) -> tuple[str, ...]:
        row, words = (*row, str(number)), []
        for index, parts in enumerate(self._words):
            if index == self._script:
                words.append(_in_shell(parts, row))
            else:
                words.append("".join([part if isinstance(part, str) else part(row) for part in parts]))
        return tuple(words)
