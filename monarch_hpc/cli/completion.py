"""`monarch completion`: a script that teaches a shell the commands and their options."""

from __future__ import annotations

import argparse
from collections.abc import Iterator


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "tcsh", "fish"], help="the shell that will read the script")


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from _actions(subparser)


def completion(args: argparse.Namespace) -> None:
    """Print the script that completes `monarch` in a shell."""
    import shtab

    for action in _actions(args.parser):
        if action.dest == "scheduler":
            action.choices = ["slurm", "local_cwd"]
        elif action.nargs == argparse.REMAINDER or action.dest in ("component", "workspace", "output"):
            vars(action)["complete"] = shtab.FILE
    print(shtab.complete(args.parser, args.shell))
