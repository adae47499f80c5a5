"""The sections of `.torchxconfig` that give a server's default options."""

from __future__ import annotations

import configparser
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from monarch_hpc.errors import UsageError

THEIRS, OURS = "slurm", "monarch_slurm"


class Section(NamedTuple):
    path: Path
    name: str
    values: dict[str, str]


def unquoted(text: str) -> str:
    found = re.fullmatch("\"([^\"]*)\"|'([^']*)'|“([^”]*)”|‘([^’]*)’", text)  # noqa: RUF001
    return found[found.lastindex or 0] if found else text


def _value(text: str, section: str, is_shell: bool) -> str:
    if not is_shell and unquoted(text) == text:  # In a shell line, a semicolon begins no comment.
        text = re.sub(r"(^|\s);.*", "", text).strip()
    if not (is_shell and os.path.exists(unquoted(text))):  # The shell needs the quotes around a program's path.
        text = unquoted(text)
    if section == THEIRS:  # TorchX's parser interpolates.
        text = text.replace("%%", "%")
    return "" if text == "None" else text


def _read(path: Path, shell_keys: Collection[str]) -> list[Section]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=["#"])
    data = path.read_bytes()
    # That function goes by the byte order mark. A byte that is not UTF-8 does no harm in a comment.
    content = data.decode(json.detect_encoding(data), "replace").replace("\N{NO-BREAK SPACE}", " ")
    content = re.sub(r"\x1b\[[0-9;]*[mK]|\0", "", content)  # Colours from a terminal, and padding.
    parser.read_string("\n".join(content.splitlines()), path.name)
    spellings = {name: re.sub("[- .]", "_", name.strip().lower()) for name in parser.sections()}
    if OURS not in spellings.values() and (near := [name for name in spellings if spellings[name][:7] == "monarch"]):
        raise UsageError(f"there is no section [{OURS}]. Is that what [{near[0]}] means?")
    found = []
    for name, spelling in spellings.items():
        if spelling in (THEIRS, OURS):
            values = {key: _value(text, spelling, key in shell_keys) for key, text in parser.items(name)}
            if odd := [key for key, text in values.items() if "\ufffd" in text]:
                raise UsageError(f"the value of {odd[0]} is not UTF-8 text. Save the file as UTF-8.")
            found.append(Section(path, spelling, values))
    return found


def sections(shell_keys: Collection[str]) -> list[Section]:
    """Return the sections, the weakest first: TorchX's lie beneath ours. `None` reads as an empty value."""
    if named := os.environ.get("TORCHXCONFIG"):
        paths = [Path(named)]
    else:  # As in TorchX, the home folder's file wins.
        places = dict.fromkeys(os.path.abspath(folder) for folder in (".", Path.home()))
        paths = [path for place in places if os.path.isfile(path := Path(place, ".torchxconfig"))]
    found = []
    for path in paths:
        try:
            found += _read(path, shell_keys)
        except (OSError, configparser.Error, UsageError) as error:
            raise UsageError(f"In {path}: {' '.join(str(error).split())}") from None
    return sorted(found, key=lambda section: section.name == OURS)
