"""A script's use of argparse, which the planner repeats, since variables are often set from flags."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from monarch_hpc.torchrun.preload import values
from monarch_hpc.torchrun.preload.values import DATA, Imported, Known, Scope, Table, Unsure, Value, computed, read


class QuietParser(argparse.ArgumentParser):
    """Where the script would print its usage and exit, there is no more to plan."""

    def _stop(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsure

    error = exit = _print_message = _stop


def _real(value: Value) -> Any:
    if isinstance(value, Imported) and value.name in values.PURE:
        return values.PURE[value.name]
    return found.value if isinstance(found := read(value), Known) else DATA


def new_parser(args: list[Value], keywords: dict[str, Value]) -> Table:
    only_for_help = {"description", "epilog", "formatter_class", "prog", "usage"}
    options = {key: _real(value) for key, value in keywords.items() if key not in only_for_help}
    is_known = len(args) < 2 and set(options) <= {"add_help", "allow_abbrev"} and DATA not in options.values()
    values.blurred(*keywords.values())  # Its parents may be among them.
    return Table(QuietParser(**options) if is_known else None)


def use_parser(
    table: Table, method: str, args: list[Value], keywords: dict[str, Value], argv: list[str]
) -> Value | None:
    """Return the result of a parser's method, or None if it cannot be known."""
    if method in ("add_argument_group", "add_mutually_exclusive_group"):
        return table
    if method in ("parse_args", "parse_known_args") and not args and not keywords:
        found = table.content.parse_args(argv) if method == "parse_args" else table.content.parse_known_args(argv)[0]
        names = {name: DATA if value is DATA else computed(value) for name, value in vars(found).items()}
        flags = Scope("instance", names)
        return flags if method == "parse_args" else values.Pair(flags, DATA)
    words, options = list(map(_real, args)), {key: _real(value) for key, value in keywords.items() if key != "help"}
    if options.get("default") is DATA and values.blurred(keywords["default"]) is not DATA:
        return None
    if method != "add_argument" or DATA in [*words, *(value for key, value in options.items() if key != "default")]:
        return None
    table.content.add_argument(*words, **options)
    return values.OBJECT
