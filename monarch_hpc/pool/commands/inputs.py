"""Reads `--range`, `--inputs` and `--table` into rows of text."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TextIO

from monarch_hpc.errors import UsageError

MOST_TASKS = 100_000_000
_LONGEST_VALUE = 100_000  # Linux takes no argument of over 128 KiB.
_SPAN = re.compile(r"(-?[0-9]{1,18})(?: *(?:-|\.\.|\u2013) *(-?[0-9]{1,18})(?: *: *([1-9][0-9]{0,17}))?)?")
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_OF_MARKDOWN = re.compile(r"```\w*|\|?(:?--+:?\|)+(:?--+:?)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+(e[-+]?[0-9]+)?", re.IGNORECASE)
_NO_LIST = re.compile(r"-?0,0[0-9]+|-?[0-9]+,[0-9]+[eE][-+]?[0-9]+").fullmatch  # Such a comma must be a decimal one.
_NO_VALUE = re.compile(r"-?|\[[^\d,]*\]|\([^\d,]*\)").fullmatch

Row = tuple[str, ...]


class Inputs(NamedTuple):
    columns: Row  # Empty but for a table.
    rows: Iterable[Row]
    total: int | None


def _span(text: str) -> tuple[range, int]:
    """Return the numbers, and the width to which zeros pad them."""
    if not (found := _SPAN.fullmatch(text.strip())):
        hint = " For a limit on the tasks at once, add --jobs." * ("%" in text)
        raise UsageError(f"--range: {text!r} is not a range. Write it like 1-100, 0-90:10 or 1,3,7-9.{hint}")
    first, last = int(found[1]), int(found[2] or found[1])
    if last < first:
        raise UsageError(f"--range: {text!r} runs backward. Write {last}-{first}.")
    return range(first, last + 1, int(found[3] or 1)), len(found[1]) * found[1].startswith("0")


def from_range(text: str) -> Inputs:
    """As in sbatch's `--array`, both ends are included."""
    if re.search(r"(^|-)[1-9][0-9]{0,2},000\b", text):
        raise UsageError(f"--range: a comma parts ranges, so write the numbers in {text!r} without one.")
    spans = [_span(part) for part in text.strip().strip("[]{},").split(",")]
    if (total := sum(len(numbers) for numbers, _ in spans)) > MOST_TASKS:
        raise UsageError(f"--range: {total:,} tasks are over the limit of {MOST_TASKS:,}.")
    return Inputs((), ((f"{number:0{width}}",) for numbers, width in spans for number in numbers), total)


def _open(path: str, flag: str, errors: str, newline: str | None) -> TextIO:
    try:
        source = sys.stdin.fileno() if path == "-" else path
        return open(source, encoding="utf-8-sig", errors=errors, newline=newline, closefd=path != "-")
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {path}: {error.strerror}.") from None


def _refuse_nul(text: str, place: str) -> None:
    if "\0" in text:
        raise UsageError(f"{place} holds a NUL character, which no command can take. Save it as plain text in UTF-8.")


def _checked(value: str, place: str) -> str:
    """Return the argument that has the file's own bytes, in any locale."""
    _refuse_nul(value, place)
    if len(value) > _LONGEST_VALUE:
        raise UsageError(f"{place} has a value of over {_LONGEST_VALUE:,} characters, which no command can take.")
    return os.fsdecode(value.encode(errors="surrogateescape"))


def _lines(file: TextIO, name: str) -> Iterator[Row]:
    with file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_VALUE + 2), ""), 1):
            value = _checked(line.removesuffix("\n"), f"Line {number} of {name}")
            if value.strip():  # Spaces at a line's end cannot be seen, and are meant only in the name of a file.
                yield (value if value[-1] not in " \t" or os.path.lexists(value) else value.rstrip(" \t"),)


def from_lines(path: str) -> Inputs:
    """A file is read now, and standard input as the tasks go. File names need not be UTF-8."""
    rows = _lines(_open(path, "--inputs", "surrogateescape", None), "the input" if path == "-" else path)
    return Inputs((), rows, None) if path == "-" else Inputs((), read := list(rows), len(read))


def spelling(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def _records(text: str, separator: str, path: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row that has any, and is no fence or rule of Markdown."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not _OF_MARKDOWN.fullmatch(separator.join(cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"Line {reader.line_num} of {path} cannot be read: {error}. Check its quotes.") from None


def _find_header(text: str, wanted: Collection[str], path: str) -> tuple[str, int, list[str]]:
    """Return the separator, and the line and cells of the row that names most of the wanted columns."""
    candidates = [
        (len(set(wanted) & set(map(spelling, cells))), sum(map(bool, cells)), -line, separator, cells)
        for separator in _SEPARATORS
        for line, cells in itertools.islice(_records(text[: 1 << 16], separator, path), _TITLE_ROWS)
    ]
    if not candidates:
        raise UsageError(f"{path} is empty. Its first row must name the columns.")
    named, _, line, separator, cells = max(candidates, key=lambda one: (one[0], one[0] and one[2], one[1], one[2]))
    if not named:
        _, _, line, separator, cells = max(candidates, key=lambda one: (one[2], one[1]))
    return separator, -line, cells


def _as_number(cell: str, separator: str, has_decimal_commas: bool, place: str) -> str:
    """Return a number as programs read it, and anything else as it is."""
    if not cell.isascii() and re.fullmatch(r"[-+]?[0-9.]+", plain := unicodedata.normalize("NFKC", cell)):
        return plain if all(unicodedata.east_asian_width(sign) == "F" or sign.isascii() for sign in cell) else cell
    if re.fullmatch(r"-?[0-9]{1,3}([\u00a0\u202f][0-9]{3})+([.,][0-9]+)?", cell):  # Only a spreadsheet writes these.
        return "".join(cell.split()).replace(",", ".")
    if separator != ";" or not _DECIMAL_COMMA.fullmatch(cell):
        return cell
    if not has_decimal_commas:
        raise UsageError(
            f"{place} has {cell}, which may be a list, or {cell.replace(',', '.')} with a decimal comma. Write a "
            "number with a point. For lists, save the table with commas or tabs between its columns."
        )
    return cell.replace(",", ".")


def from_table(path: str, wanted: Collection[str]) -> Inputs:
    """`wanted` are the spellings of the names that the command has in braces. Rows above the header are titles."""
    with _open(path, "--table", "strict", "") as file:
        try:
            _refuse_nul(text := file.read(), path)
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not text in UTF-8. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    separator, header_line, header = _find_header(text, wanted, path)
    named = [index for index, name in enumerate(header) if name]
    spellings = [spelling(header[index]) for index in named]
    if repeated := [name for name in wanted if spellings.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    used = [index for index in named if spelling(header[index]) in wanted]
    records, rows = list(_records(text, separator, path)), list[Row]()
    has_decimal_commas = any(_NO_LIST(cell) for _, cells in records for cell in cells)
    for line, cells in records:
        if line <= header_line or (cells == header and len(named) > 1):
            continue
        place = f"Line {line} of {path}"
        if any(cells[len(header) :]):
            raise UsageError(f"{place} has more cells than the header. Put quotes around a value with {separator!r}.")
        if missing := [header[index] for index in used if index >= len(cells)]:
            raise UsageError(
                f"{place}, which begins with {cells[0][:40]!r}, has no {missing[0]}. Complete or delete it."
            )
        if not rows and all(_NO_VALUE(cell) for cell in cells):
            raise UsageError(f"{place} looks like a row of units, and not like a task. Delete it.")
        for index in used:
            cells[index] = _as_number(cells[index], separator, has_decimal_commas, place)
        if "\n" in cells[-1] and text.count('"') % 2:
            raise UsageError(f"{place} ends a value whose quotes are never closed. It begins {cells[-1][:40]!r}.")
        rows.append(tuple(_checked(cells[index], place) if index < len(cells) else "" for index in named))
    return Inputs(tuple(header[index] for index in named), rows, len(rows))
