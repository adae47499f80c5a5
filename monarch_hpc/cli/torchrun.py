"""`monarch torchrun`: torchrun's flags as it reads them, beside our own."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import NoReturn

from monarch_hpc.cli import starting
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
_NEEDLESS = (
    "node-rank", "rdzv-backend", "rdzv-endpoint", "rdzv-conf", "master-addr", "local-addr", "monitor-interval",
    "start-method", "event-log-handler", "logs-specs",
)  # fmt: skip
_OURS = {
    "spares": ("N", "more nodes, which take the place of any that die"),
    "hang-timeout": ("TIME", "fail the attempt after so long with no progress; by default never"),
    "hang-report": ("TIME", "print the ranks' stacks after so long with no progress; by default 60 seconds, 0 never"),
    "signal": ("NAME", "warn the script with this signal at a preemption, and before the time limit"),
    "requeue": ("", "warn it, by default with TERM, and then run the batch job again"),
    "max-requeues": ("N", "how often --requeue does that; by default 10"),
    "no-preload": ("", "start each rank as a new Python, which does all its own imports"),
}
_FLAGS = {**_THEIRS, **dict.fromkeys(_NEEDLESS, ("VALUE", argparse.SUPPRESS)), **_OURS}
_LETTERS = {"module": "-m", "redirects": "-r", "tee": "-t"}
_WITHOUT_VARIABLE = ("logs-specs", "numa-binding", *_OURS)


def arguments(parser: argparse.ArgumentParser) -> None:
    for name, (value, meaning) in _FLAGS.items():
        flags = [*filter(None, [_LETTERS.get(name)]), f"--{name}"]
        if value:
            parser.add_argument(*flags, metavar=value, help=meaning)
        else:
            parser.add_argument(*flags, action="store_const", const="", help=meaning)
    starting.scheduler_arguments(parser, starting.HELD_OR_HERE)
    starting.naming_arguments(parser)
    starting.script_arguments(parser)
    parser.set_defaults(mesh=[])


def _refuse(why: str) -> NoReturn:
    print(f"monarch torchrun: {why}", file=sys.stderr)
    sys.exit(2)


def _spelling(flag: str, known: Collection[str]) -> str:
    """Return the flag that this one means. It may have underscores, or be the beginning of only one of torchrun's."""
    if (plain := flag if flag in known else flag.replace("_", "-")) in known:
        return plain
    begun = [f"--{name}" for name in (*_THEIRS, *_NEEDLESS) if f"--{name}".startswith(plain)]
    if len(begun) == 1:
        return begun[0]
    import difflib

    near = begun[:4] or difflib.get_close_matches(plain, known, 1, 0.7)
    advice = f"Write {' or '.join(near)}." if near else "The script's own flags go after its name."
    _refuse(f"there is no flag {flag}. {advice} See `monarch torchrun --help`.")


def respelled(words: Sequence[str]) -> list[str]:
    """Return the flags in argparse's spelling, then `--`, and then the script's own words, of which none is a flag."""
    arguments(parser := argparse.ArgumentParser())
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


def _variable(name: str) -> str:
    return f"PET_{name.upper().replace('-', '_')}"


def _inherited() -> dict[str, str]:
    """Return the flags that `PET_` variables give."""
    found = {}
    for name, (takes_value, _) in _FLAGS.items():
        value = "" if name in _WITHOUT_VARIABLE else os.environ.get(_variable(name), "").strip()
        if value and not takes_value and not value.isdecimal():
            _refuse(f"{_variable(name)} is {value!r}. Write 1 or 0.")
        if value and (takes_value or int(value)):
            found[name] = value if takes_value else ""
    return found


def torchrun(args: argparse.Namespace) -> int:
    """Run a script that was written for torchrun, and start it again when ranks or nodes fail."""
    from monarch_hpc.torchrun import options

    starting.open_standard_streams()
    command = args.command[args.command[:1] == ["--"] :]
    typed = {name: value for name in _FLAGS if (value := getattr(args, name.replace("-", "_"))) is not None}
    flags = _inherited() | typed
    try:
        run = options.parse(flags, command)
        args.spares = str(run.spares)
        spec = starting.job_spec(args, os.path.basename(command[0]) or "torchrun")
        starting.check_launch(args, spec)
    except UsageError as error:
        sources = [name for name in flags if name not in typed and f"--{name}" in str(error)]
        _refuse(str(error) + "".join(f" {_variable(name)} has set --{name}." for name in sources))
    from monarch_hpc.torchrun import checks, placement

    if (needless := [f"--{name}" for name in _NEEDLESS if name in flags]) and placement.is_first():
        print(
            f"monarch: the nodes find each other by themselves, so these have no effect: {', '.join(needless)}.",
            file=sys.stderr,
        )
    if not (args.batch or args.dryrun):
        return placement.run(run, spec, args.server)
    anchor = checks.check_program(run.program, spec)
    kept = [
        f"--{name}={value}" if _FLAGS[name][0] else f"--{name}"
        for name, value in flags.items()
        if name not in (*_NEEDLESS, "spares")
    ]
    launcher = [*placement.PYTHON_ARGS, *kept, "--", *command]
    return starting.submit(args, placement.for_new_nodes(run, spec), [anchor, *command[1:]], launcher)
