"""The flags of torchrun and of `monarch torchrun`, and the ways in which they may be spelled."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Sequence

from monarch_hpc.errors import UsageError

# Each flag's name, its value's name if it takes one, and its meaning.
_THEIRS = {
    "nnodes": ("N|MIN:MAX", "the number of nodes; by default all that are held, or else 1"),
    "nproc-per-node": ("N", "the ranks on each node: a number, gpu, xpu, cpu or auto; by default 1"),
    "max-restarts": ("N", "how often to start all ranks again after a failure; by default 0"),
    "standalone": ("", "run on one node; under srun, each task is a run of its own"),
    "module": ("", "SCRIPT is a module, as with python -m"),
    "no-python": ("", "SCRIPT is a program on the path"),
    "run-path": ("", "SCRIPT is a Python file, whatever other flags say"),
    "role": ("NAME", "the value of ROLE_NAME, and the prefix of lines with --tee"),
    "rdzv-id": ("ID", "the value of TORCHELASTIC_RUN_ID; by default the job's id"),
    "master-port": ("PORT", "the port of the ranks' store; by default a free one"),
    "log-dir": ("DIR", "where --redirects, --tee and torch's @record write their files"),
    "redirects": ("STREAMS", "send to files only: 1 stdout, 2 stderr, 3 both, or by local rank, as in 0:1,1:2"),
    "tee": ("STREAMS", "send to files, and with a prefix to the console"),
    "local-ranks-filter": ("RANKS", "show only these local ranks, as in 0,1"),
    "duplicate-stdout-filters": ("TEXTS", "copy the lines of --tee that hold one of these to filtered_stdout.log"),
    "duplicate-stderr-filters": ("TEXTS", "the same for filtered_stderr.log"),
    "signals-to-handle": ("SIGNALS", "those that are passed on, and end the run; by default TERM, INT, HUP and QUIT"),
    "shutdown-timeout": ("TIME", "how long ranks have from that signal until SIGKILL; by default 30 seconds"),
    "virtual-local-rank": ("", "show each rank only its own GPU, with LOCAL_RANK 0"),
    "numa-binding": ("MODE", "keep each rank near its GPU: node, socket, exclusive or core-complex"),
}
NEEDLESS = (
    "node-rank", "rdzv-backend", "rdzv-endpoint", "rdzv-conf", "master-addr", "local-addr", "monitor-interval",
    "start-method", "event-log-handler", "logs-specs",
)  # fmt: skip
OURS = {
    "spares": ("N", "more nodes, which take the place of any that die"),
    "hang-timeout": ("TIME", "fail the attempt after so long with no progress; by default never"),
    "hang-report": ("TIME", "print the ranks' stacks after so long with no progress; by default 60 seconds, 0 never"),
    "signal": ("NAME", "warn the script with this signal at a preemption, and before the time limit"),
    "requeue": ("", "warn it, by default with TERM, and then run the batch job again"),
    "max-requeues": ("N", "how often --requeue does that; by default 10"),
    "no-preload": ("", "start each rank as a new Python, which does all its own imports"),
}
ALL = {**_THEIRS, **dict.fromkeys(NEEDLESS, ("VALUE", argparse.SUPPRESS)), **OURS}
_LETTERS = {"module": "-m", "redirects": "-r", "tee": "-t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (value, meaning) in ALL.items():
        flags = [*filter(None, [_LETTERS.get(name)]), f"--{name}"]
        if value:
            parser.add_argument(*flags, metavar=value, help=meaning)
        else:
            parser.add_argument(*flags, action="store_const", const="", help=meaning)


def typed(args: argparse.Namespace) -> dict[str, str]:
    """Return the flags that were given, by their names with hyphens."""
    return {name: value for name in ALL if (value := getattr(args, name.replace("-", "_"))) is not None}


def _spelling(flag: str, known: Collection[str]) -> str:
    """Return the flag that this one means. It may have underscores, or be the beginning of only one of torchrun's."""
    if (plain := flag if flag in known else flag.replace("_", "-")) in known:
        return plain
    begun = [f"--{name}" for name in (*_THEIRS, *NEEDLESS) if f"--{name}".startswith(plain)]
    if len(begun) == 1:
        return begun[0]
    import difflib

    near = begun[:4] or difflib.get_close_matches(plain, known, 1, 0.7)
    advice = f"Write {' or '.join(near)}." if near else "The script's own flags go after its name."
    raise UsageError(f"there is no flag {flag}. {advice} See `monarch torchrun --help`.")


def respelled(words: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Return the flags in argparse's spelling, then `--`, and then the script's own words, of which none is a flag."""
    known, flags, rest = parser._option_string_actions, [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        flag, equals, value = rest.pop(0).partition("=")
        if not re.fullmatch("-[rt][0-9].*|-s(slurm|local.*)", flag):  # Those hold their value.
            action = known[_spelling(flag, known)]
            flag = action.option_strings[-1]
            if action.nargs != 0 and not equals and rest and not re.match("--?[a-z]", rest[0]):
                equals, value = "=", rest.pop(0)
        flags.append(flag + equals + value)
    if "--" in rest[:2]:  # Torchrun drops one, before the script or right after it.
        rest.remove("--")
    return [*flags, "--", *rest]
