"""`monarch torchrun`: torchrun's flags as it reads them, beside our own."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence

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
_LAUNCH_VALUES = ("-s", "--scheduler", "-cfg", "--cfg", "--scheduler_args", "--sbatch", "--name", "--server")
_LAUNCH_SWITCHES = ("--batch", "--wait", "--dryrun", "--dry-run", "--help")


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


def _spelling(flag: str) -> str:
    """Return the flag that this one means. It may have underscores, or be the beginning of only one of torchrun's."""
    name = flag.removeprefix("--").lower().replace("_", "-")
    if name in _FLAGS:
        return f"--{name}"
    begun = [known for known in (*_THEIRS, *_NEEDLESS) if known.startswith(name)]
    return f"--{begun[0]}" if len(begun) == 1 and flag not in (*_LAUNCH_VALUES, *_LAUNCH_SWITCHES) else flag


def respelled(words: Sequence[str]) -> list[str]:
    """Return the flags in argparse's spelling, then `--`, and then the script's own words, of which none is a flag."""
    flags, rest = [], list(words)
    letters = {letter: f"--{name}" for name, letter in _LETTERS.items()}
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        flag = _spelling(flag) if flag.startswith("--") else letters.get(flag, flag)
        takes_value = flag in _LAUNCH_VALUES or _FLAGS.get(flag[2:], [""])[0]
        if takes_value and not equals and rest and not re.match("--?[a-z]", rest[0]):
            equals, value = "=", rest.pop(0)
        flags.append(flag + equals + value)
    return [*flags, "--", *rest[:1], *rest[1 + (rest[1:2] == ["--"]) :]]


def _given(args: argparse.Namespace) -> dict[str, str]:
    """Return the flags that the command line or their `PET_` variables give."""
    found = {}
    for name, (takes_value, _) in _FLAGS.items():
        attribute = name.replace("-", "_")
        variable = "" if name in _WITHOUT_VARIABLE else os.environ.get(f"PET_{attribute.upper()}", "").strip()
        if (value := getattr(args, attribute)) is not None:
            found[name] = value
        elif variable and not takes_value and not variable.isdecimal():
            raise UsageError(f"PET_{attribute.upper()} is {variable!r}. Write 1 or 0.")
        elif variable and (takes_value or int(variable)):
            found[name] = variable if takes_value else ""
    return found


def torchrun(args: argparse.Namespace) -> int:
    """Run a script that was written for torchrun, and start it again when ranks or nodes fail."""
    from monarch_hpc.torchrun import options

    command = args.command[args.command[:1] == ["--"] :]
    try:
        flags = _given(args)
        run = options.parse(flags, command)
    except UsageError as error:
        print(f"monarch torchrun: {error}", file=sys.stderr)
        return 2
    from monarch_hpc.torchrun import checks, placement

    args.spares = str(run.spares)
    spec = starting.job_spec(args, os.path.basename(command[0]) or "torchrun")
    starting.check_launch(args, spec)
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
    launcher = [*placement.PYTHON_ARGS, *kept, "--", command[0], "--", *command[1:]]
    return starting.submit(args, placement.for_new_nodes(run, spec), [anchor, *command[1:]], launcher)
