"""Write the reference in docs/commands.md from the command line's own parsers. Run it after changing a command."""

from __future__ import annotations

import argparse
import html
from collections.abc import Iterator
from pathlib import Path

from monarch_hpc.cli import COMMANDS

PAGE = Path(__file__).resolve().parents[2] / "docs" / "commands.md"
MARK = "<!-- scripts/tools/command_reference.py writes the rest of this page. -->\n"


def _spelling(action: argparse.Action) -> str:
    value = str(action.metavar or "\\|".join(action.choices or [action.dest.upper()]))
    if not action.option_strings:
        return f"`[{value}]`" if action.nargs == "?" else f"`{value}`"
    value = "" if action.nargs == 0 else value if value.startswith("=") else f" {value}"
    return ", ".join(f"`{flag}{value * (flag == action.option_strings[-1])}`" for flag in action.option_strings)


def _sections() -> Iterator[str]:
    for name, command in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        yield f"### `{name}`\n\n{command.run.__doc__}\n\n```sh\nmonarch {name} {command.example}\n```\n"
        rows = [
            f"| {_spelling(action)} | {html.escape((action.help or '') % vars(action), quote=False)} |\n"
            for action in parser._actions
            if action.help != argparse.SUPPRESS
        ]
        yield "".join(["| Argument | Meaning |\n|---|---|\n", *rows])


def page() -> str:
    return "\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *_sections()])


if __name__ == "__main__":
    PAGE.write_text(page())
