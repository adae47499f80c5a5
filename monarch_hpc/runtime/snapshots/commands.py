"""What the text of a shell command says about the files that it changes where Python cannot see."""

from __future__ import annotations

import os
import re

_WORD = r"[^\s'\"=<>()`,;&|]+"
_PYTHON = r"(python[\d.]*|torchrun|accelerate|deepspeed|monarch)(\s|$)"
_PROGRAM = r"\s*(\S*/)?"
_HARMLESS = r"cat|head|tail|grep|wc|diff|ls|du|echo|jq|git|sbatch|\w+sum|sleep|uname|hostname|file|lscpu|ldconfig"
_HARMLESS += r"|nvidia-smi|scontrol|squeue|sinfo|sacct|scancel|wandb-core|torch_shm_manager"
_READER = rf"({_HARMLESS}|source|\.|(ba|z)?sh)(\s|$)"


def words(command: str) -> list[str]:
    return re.findall(_WORD, command)


def is_python(command: str) -> bool:
    return bool(re.match(_PROGRAM + _PYTHON, command))


def runs_python(command: str) -> bool:
    return bool(re.search(rf"(^|[\s/]){_PYTHON}", command))


def is_harmless(command: str) -> bool:
    one_in_a_shell = rf"{_PROGRAM}sh -c (?=[^>;&|`(\n]*\Z)"
    return bool(re.match(rf"({one_in_a_shell})?{_PROGRAM}({_HARMLESS})(\s|$)", command))


def may_change(command: str) -> set[str]:
    """Return the words that are redirected to, or given to a program that is not known to only read them."""
    command = re.sub(r"""(python[\d.]*) -c ('[^']*'|"[^"]*")""", r"\1 ", command)  # It marks its own writes.
    found = set(re.findall(rf">\|?\s*['\"]?({_WORD})", command))
    for part in re.split(r"[;&|\n]|sh -l?c ", command):
        if not runs_python(part) and not re.match(_PROGRAM + _READER, part) and not part.lstrip().startswith("#"):
            arguments = words(part)[1:]
            if arguments and re.match(rf"{_PROGRAM}(cp|rsync|scp)\s", part):
                *sources, target = arguments
                arguments = [target, *(f"{target}/{os.path.basename(source)}" for source in sources)]
            found.update(arguments)
    return found


def path_suffix(word: str) -> str:
    """Return what the path in a word must end with, whatever the shell's variables and working directory are."""
    return "/" + re.sub(r"^(.*([$~*}][^/]*|(^|/)\.\.?)/)?", "", os.path.normpath(word)).lstrip("/")
