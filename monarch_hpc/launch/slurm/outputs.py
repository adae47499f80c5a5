"""The files that take a job's output, which sbatch names by patterns.

SLURM reads `%j` as the job's id and `%%` as `%`. It drops every backslash, and then expands nothing, and a line of its
script cannot hold a control character. The script itself opens the files that SLURM therefore cannot name.
"""

from __future__ import annotations

import os
import re

from monarch_hpc.errors import UsageError

CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_SYMBOL = re.compile(r"(%[0-9]*.)", re.DOTALL)


def pattern(folder: str | os.PathLike[str], name: str) -> str:
    """Return the pattern of the files `name` in a folder, whatever that is called."""
    return os.path.join(os.fspath(folder).replace("%", "%%"), name)


def anchored(text: str, folder: str) -> str:
    """SLURM puts the job's folder before a relative pattern, and then reads that as part of the pattern too."""
    folder = os.path.abspath(folder)
    return pattern(folder, text) if "%" in folder or is_beyond_slurm(f"{folder}/") else text


def is_beyond_slurm(text: str) -> bool:
    """A backslash in the file's own name is left to SLURM: it is how its users turn expansion off."""
    return "\\" in os.path.dirname(text) or CONTROL.search(text) is not None


def around_id(text: str) -> list[str]:
    """Return the plain text before, between and after each `%j`."""
    parts = [""]
    for piece in _SYMBOL.split(text):
        if piece == "%j":
            parts.append("")
        elif _SYMBOL.fullmatch(piece) and piece != "%%" and is_beyond_slurm(text):
            character = "a backslash" if "\\" in text else "a control character"
            raise UsageError(
                f"SLURM cannot expand {piece} in {text!r}, because that holds {character}. "
                "Rename the folder, or use only %j and %%."
            )
        else:
            parts[-1] += "%" if piece == "%%" else piece
    return parts
