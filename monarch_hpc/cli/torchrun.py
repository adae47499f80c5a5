"""`monarch torchrun`: torchrun's flags as it reads them, beside our own."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from monarch_hpc.cli import starting
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import torchrun_flags as flags

_WITHOUT_VARIABLE = ("logs-specs", "numa-binding", *flags.OURS)


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    starting.scheduler_arguments(parser, starting.HELD_OR_HERE)
    starting.naming_arguments(parser)
    starting.script_arguments(parser)
    parser.set_defaults(mesh=[])


def _refuse(why: str) -> NoReturn:
    print(f"monarch torchrun: {why}", file=sys.stderr)
    sys.exit(2)


def respelled(words: Sequence[str]) -> list[str]:
    arguments(parser := argparse.ArgumentParser())
    try:
        return flags.respelled(words, parser)
    except UsageError as error:
        _refuse(str(error))


def _variable(name: str) -> str:
    return f"PET_{name.upper().replace('-', '_')}"


def _inherited() -> dict[str, str]:
    """Return the flags that `PET_` variables give."""
    found = {}
    for name, (takes_value, _) in flags.ALL.items():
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
    typed = flags.typed(args)
    given = _inherited() | typed
    try:
        run = options.parse(given, command)
        args.spares = str(run.spares)
        spec = starting.job_spec(args, os.path.basename(command[0]) or "torchrun")
        starting.check_launch(args, spec)
    except UsageError as error:
        sources = [name for name in given if name not in typed and f"--{name}" in str(error)]
        _refuse(str(error) + "".join(f" {_variable(name)} has set --{name}." for name in sources))
    from monarch_hpc.torchrun import checks, placement

    if (needless := [f"--{name}" for name in flags.NEEDLESS if name in given]) and placement.is_first():
        print(
            f"monarch: the nodes find each other by themselves, so these have no effect: {', '.join(needless)}.",
            file=sys.stderr,
        )
    if not (args.batch or args.dryrun):
        return placement.run(run, spec, args.server)
    anchor = checks.check_program(run.program, spec)
    kept = [
        f"--{name}={value}" if flags.ALL[name][0] else f"--{name}"
        for name, value in given.items()
        if name not in (*flags.NEEDLESS, "spares")
    ]
    launcher = [*placement.PYTHON_ARGS, *kept, "--", *command]
    return starting.submit(args, placement.for_new_nodes(run, spec), [anchor, *command[1:]], launcher)
