"""The `monarch` command: arguments and printing. A command imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from monarch_hpc import __version__
from monarch_hpc.cli import completion, jobs, looking, mapping, servers, starting, torchrun
from monarch_hpc.errors import ActorError, UsageError


class Subcommand(NamedTuple):
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]  # Its docstring is the help.
    example: str


COMMANDS = {
    "run": Subcommand(
        starting.run_arguments, starting.run, "-s slurm --mesh trainers:2 -cfg time=30 train.py --lr 0.1"
    ),
    "torchrun": Subcommand(
        torchrun.arguments, torchrun.torchrun, "-s slurm --nnodes 2 --nproc-per-node gpu --max-restarts 3 train.py"
    ),
    "map": Subcommand(
        mapping.arguments, mapping.map_command, "-s slurm --max-hosts 4 --inputs files.txt -- python score.py {}"
    ),
    "create": Subcommand(starting.create_arguments, starting.create, "-s slurm -arg meshes=trainers:2 -cfg time=4h"),
    "apply": Subcommand(jobs.apply_arguments, jobs.apply, "jobs.training"),
    "context": Subcommand(jobs.context_arguments, jobs.context, "use evaluation"),
    "list": Subcommand(servers.list_arguments, servers.list_servers, "--all"),
    "info": Subcommand(servers.info_arguments, servers.info, "--wait slurm:///1234"),
    "logs": Subcommand(servers.logs_arguments, servers.logs, "-f --rank 0 1234"),
    "exec": Subcommand(jobs.exec_arguments, jobs.execute, "--mesh trainers -- nvidia-smi -L"),
    "stacks": Subcommand(looking.stacks_arguments, looking.stacks, "1234"),
    "top": Subcommand(looking.top_arguments, looking.top, "--sort age 1234"),
    "trace": Subcommand(looking.trace_arguments, looking.trace, "-o trace.json 1234"),
    "debug": Subcommand(looking.debug_arguments, looking.debug, "--host node7"),
    "stop": Subcommand(servers.handle_argument, servers.stop, "1234"),
    "bounce": Subcommand(servers.handle_argument, servers.bounce, "1234"),
    "kill": Subcommand(jobs.kill_arguments, jobs.kill, "slurm:///1234"),
    "doctor": Subcommand(starting.doctor_arguments, starting.doctor, "-s slurm -cfg partition=debug"),
    "completion": Subcommand(completion.arguments, completion.completion, "bash > ~/.monarch.bash  # Then source it."),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def get_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="monarch",
        description="Run one Python script on a whole SLURM allocation.",
        epilog=f"example:\n  monarch run {COMMANDS['run'].example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"monarch-hpc {__version__}")
    parser.set_defaults(parser=parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.run.__doc__,
            description=command.run.__doc__,
            epilog=f"example:\n  monarch {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser


def _repeat_lost_signal(usual: Callable[[Any], object], report: Any) -> None:
    """Python drops what a signal's handler raises inside a finalizer, and each import runs one."""
    error = report.exc_value
    status = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "code", 0)
    if status not in (128 + signal.SIGHUP, 128 + signal.SIGINT, 128 + signal.SIGTERM):
        usual(report)
        return
    import threading

    def raise_again(*_: object) -> NoReturn:  # The first handler may ignore a second signal.
        raise error

    signal.signal(status - 128, raise_again)
    threading.Timer(0.01, os.kill, [os.getpid(), status - 128]).start()


def main(argv: Sequence[str] | None = None) -> int:
    sys.unraisablehook = partial(_repeat_lost_signal, sys.unraisablehook)
    parser = get_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args([words[0], *torchrun.respelled(words[1:])] if words[:1] == ["torchrun"] else words)
    if "run" not in args:
        parser.print_help()
        sys.exit(1)
    try:
        return args.run(args) or 0
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        print(f"monarch: cannot write {text!a} in {error.encoding}. Set LC_ALL=C.UTF-8.", file=sys.stderr)
        return 1
    except (UsageError, ActorError, RuntimeError, OSError) as error:
        print(f"monarch: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        from monarch_hpc.extension.system import was_abrupt

        was_abrupt.set()  # Do not wait for calls that are still running, as a script's end would.
        return 130
