"""sbatch's flags as people write them, and the ones that a server cannot take."""

from __future__ import annotations

import re
import shlex

from monarch_hpc.components.meshes import clean_gpus
from monarch_hpc.errors import UsageError

Flags = dict[str, str | None]

SWITCHES = {
    "contiguous", "exclusive", "get-user-env", "hold", "no-kill", "no-requeue", "overcommit", "oversubscribe",
    "parsable", "quiet", "reboot", "requeue", "spread-job", "test-only", "use-min-nodes", "wait",
}  # fmt: skip
NAMES = SWITCHES | {
    "account", "acctg-freq", "array", "bb", "bbf", "begin", "chdir", "cluster", "cluster-constraint", "clusters",
    "comment", "constraint", "container", "core-spec", "cores-per-socket", "cpu-freq", "cpus-per-gpu",
    "cpus-per-task", "deadline", "delay-boot", "dependency", "distribution", "error", "exclude", "export",
    "export-file", "extra", "extra-node-info", "gpu-bind", "gpu-freq", "gpus", "gpus-per-node", "gpus-per-socket",
    "gpus-per-task", "gres", "gres-flags", "hint", "input", "job-name", "kill-on-invalid-dep", "licenses",
    "mail-type", "mail-user", "mcs-label", "mem", "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus", "network",
    "nice", "nodefile", "nodelist", "nodes", "ntasks", "ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node",
    "ntasks-per-socket", "open-mode", "output", "partition", "prefer", "priority", "profile", "propagate", "qos",
    "reservation", "segment", "signal", "sockets-per-node", "switches", "threads-per-core", "time", "time-min", "tmp",
    "tres-bind", "tres-per-task", "wait-all-nodes", "wckey", "wrap",
}  # fmt: skip
# sbatch takes one flag of each group.
RIVALS = [
    {"requeue", "no-requeue"},
    {"exclusive", "oversubscribe"},
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"gpus-per-node", "gpus-per-task", "gpus-per-socket", "gpus"},
]
_LETTERS = {
    "a": "array", "A": "account", "b": "begin", "B": "extra-node-info", "c": "cpus-per-task", "C": "constraint",
    "d": "dependency", "D": "chdir", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "i": "input",
    "J": "job-name", "k": "no-kill", "L": "licenses", "m": "distribution", "M": "clusters", "n": "ntasks",
    "N": "nodes", "o": "output", "O": "overcommit", "p": "partition", "q": "qos", "Q": "quiet", "s": "oversubscribe",
    "S": "core-spec", "t": "time", "w": "nodelist", "W": "wait", "x": "exclude",
}  # fmt: skip
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_UNFIT = {
    "array": "A server is one job. For an array, use `sbatch --array` on a script that runs `python train.py`.",
    "clusters": "A server runs on this cluster. Log in to the other one, and start it there.",
    "ntasks-per-gpu": "SLURM starts one daemon on each host. For a proc per GPU, use spawn_procs(per_host=...).",
    "parsable": "`monarch create` and `monarch run --batch` print only the handle anyway.",
    "quiet": "monarch needs the job's id, which sbatch prints.",
    "test-only": "It starts no job. Use --dryrun, and pipe that into `sbatch --test-only`.",
    "wait": "To wait for a batch job, use `monarch run --batch --wait`.",
    "wrap": "monarch writes the job's script. Put commands that must run first in the option `setup`.",
}


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Cannot read {text!r}: {str(error).lower()}.") from None


def long_name(word: str) -> str:
    """Return the flag that `word` spells or, as sbatch allows, begins. A site's plugins add flags unknown to us."""
    name = word.lower().replace("_", "-")
    begun = [known for known in NAMES if known.startswith(name)]
    name = begun[0] if len(begun) == 1 else name if begun or name in _ALIASES else word
    name = _ALIASES.get(name, name)
    if name in _UNFIT:
        raise UsageError(f"Drop --{name}. {_UNFIT[name]}")
    return name


def parse_flags(text: str) -> Flags:
    """Read sbatch flags, by long name. A flag with no value maps to None, and `--flag=` to "", which removes it."""
    flags: Flags = {}
    name = None
    for word in split_words(text):
        if found := re.fullmatch(r"--([A-Za-z][A-Za-z0-9_-]*)(?:=(.*))?", word, re.DOTALL):
            name = long_name(found[1])
            flags[name] = found[2]
        elif word[:1] == "-" and word[1:2] in _LETTERS:
            name = long_name(_LETTERS[word[1]])
            flags[name] = word[2:] or None
        elif name and word[:1] != "-":
            flags[name] = f"{flags[name]} {word}" if flags[name] else word
        else:
            raise UsageError(f"{word!r} is not an sbatch flag. Write its long form, as in --sbatch=--reservation=NAME.")
    return {name: clean_gpus(value) if value and name in RIVALS[-1] else value for name, value in flags.items()}


def format_flags(flags: Flags) -> str:
    return shlex.join(f"--{name}" + ("" if value is None else f"={value}") for name, value in flags.items())


def one_flag(text: str) -> str:
    """Quote one `--flag=value`, so that its value stays as it is. Other forms are left for `parse_flags` to split."""
    whole = re.fullmatch(r"--[a-z-]+=.*", text.strip(), re.DOTALL) and not re.search(
        r"""\s--[a-z]|=(["']).*\1$""", text
    )
    return shlex.quote(text.strip()) if whole else text
