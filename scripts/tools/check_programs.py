#!/usr/bin/env python3
"""Run seeded random programs on a mesh of two ranks and in a process with plain torch, and compare all that they leave.

A program matches if each rank has the same values to the last bit, and the same dtypes, shapes, strides and aliases, or
if both sides raise. It is refused if only the mesh raises, at the call, and names a way round; any other such error is
obscure.

The exit status is 1 if a program differs or has an obscure error, or if 5% are refused.
"""

import argparse
import contextlib
import faulthandler
import multiprocessing
import os
import re
import sys
import textwrap
import threading
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, NamedTuple

import random_programs
from random_programs import Facts, Raised, Statement

import monarch_hpc as monarch

OUTCOMES = ("match", "refused", "obscure", "different")
PATIENCE = 120  # Seconds.
WAY_ROUND = re.compile(r"no_mesh|under the mesh|under a mesh|inspect\(|remote\(|distributed tensor", re.IGNORECASE)


class Verdict(NamedTuple):
    outcome: str
    why: str = ""


def read(tensors: dict[str, Any]) -> list[Facts]:
    shards = {path: tensor for path, tensor in tensors.items() if isinstance(tensor, monarch.Tensor)}
    ranks = monarch.remote(random_programs.contents).call(shards).get(PATIENCE).values()
    with monarch.no_mesh.activate():
        local = random_programs.contents({path: tensors[path] for path in tensors if path not in shards})
    return [local | rank for rank in ranks]


def plain_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_plain)


def start_plain() -> None:
    """It must not outlive a check that has crashed."""
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
    random_programs.prepare()


class Checker:
    def __init__(self, mesh: Any) -> None:
        self.mesh, self._plain = mesh, plain_process()

    def close(self) -> None:
        self._plain.shutdown()

    def plainly(self, function: Any, argument: Any) -> Any:
        """Call a function in the process with plain torch. Return None if that crashes, as a few programs make it."""
        try:
            return self._plain.submit(function, argument).result(PATIENCE)
        except BrokenProcessPool:
            self._plain = plain_process()
            return None

    def _run(self, program: list[Statement]) -> list[Facts] | Raised:
        with self.mesh.activate(), random_programs.namespace(monarch.no_mesh) as names:
            try:
                return random_programs.execute(program, names) or random_programs.observe(names, read)
            except Exception as error:
                return Raised(len(program), f"{type(error).__name__}: {error}")

    def judge(self, program: list[Statement]) -> Verdict:
        expected = self.plainly(random_programs.run_locally, program)
        if expected is None:
            return Verdict("invalid")
        if isinstance(expected, Raised):
            if expected.at < len(program) - 1 or expected.text.startswith("NameError"):
                return Verdict("invalid")  # Shrinking makes these.
            if (before := self.judge(program[:-1])).outcome != "match":
                return before
            is_raised = isinstance(self._run(program), Raised)
            return Verdict("match") if is_raised else Verdict("different", f"no error, but torch has {expected.text}")
        ranks = self._run(program)
        if isinstance(ranks, Raised):
            if ranks.text.startswith("RemoteException"):
                return Verdict("obscure", f"on a worker, {ranks.text.strip().splitlines()[-1]}")
            return Verdict("refused" if WAY_ROUND.search(ranks.text) else "obscure", ranks.text)
        for rank, facts in enumerate(ranks):
            for key in expected | facts:
                if repr(got := facts.get(key)) != repr(wanted := expected.get(key)):
                    if got is None and key in facts and "is_leaf of" in key:
                        return Verdict("obscure", f"reading the {key} raises")
                    return Verdict("different", f"{key} on rank {rank} is\n{got!r:.400}, not\n{wanted!r:.400}")
        return Verdict("match")

    def first_fault(self, program: list[Statement], verdict: Verdict) -> tuple[list[Statement], Verdict]:
        """Cut a program after the statement at which it stops matching."""
        good = 1
        while len(program) - good > 1:
            middle = (good + len(program)) // 2
            if (found := self.judge(program[:middle])).outcome == "match":
                good = middle
            else:
                program, verdict = program[:middle], found
        return program, verdict

    def shrunk(self, program: list[Statement], verdict: Verdict) -> tuple[list[Statement], Verdict]:
        for at in range(len(program) - 2, 0, -1):
            if (found := self.judge(shorter := program[:at] + program[at + 1 :])).outcome == verdict.outcome:
                program, verdict = shorter, found
        return program, verdict


def kind_of(program: list[Statement], verdict: Verdict) -> str:
    """Errors are of one kind if they read the same but for numbers, and differences if one template caused them."""
    if verdict.outcome == "different":
        return f"{verdict.why.split()[0]}: {' '.join(program[-1].template.split())}"
    return " ".join(re.sub(r"\w+\[[\d, ]*\]|\d+", "_", verdict.why).split())[:200]


def show(seed: int, program: list[Statement], verdict: Verdict) -> None:
    print(textwrap.indent(f"Seed {seed}, {verdict.outcome}: {verdict.why:.1000}", "# "))
    print(*(statement.source for statement in program), "", sep="\n", flush=True)


def main() -> int:
    epilog = f"Printed programs begin with:\n\nfrom monarch_hpc import no_mesh\n{random_programs.PRELUDE}"
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=300, help="how many programs (default: 300)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first program's seed (default: 0)")
    parser.add_argument("--whole", action="store_true", help="print every program, and not one shrunk of each kind")
    args = parser.parse_args()
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # Or the workers print each kernel's warnings.
    faulthandler.enable()
    random_programs.prepare()
    counts: Counter[str] = Counter()
    kinds: Counter[tuple[str, str]] = Counter()
    mesh = monarch.python_local_mesh(gpus=2)
    with mesh.activate():
        monarch.remote(random_programs.prepare).call().get(PATIENCE)
    checker = Checker(mesh)
    for seed in range(args.first, args.first + args.count):
        program = checker.plainly(random_programs.generate, seed)
        if program is None or (verdict := checker.judge(program)).outcome == "invalid":
            print(f"# Seed {seed} is left out, for it crashes plain torch.\n")
            continue
        if args.whole:
            show(seed, program, verdict)
        if verdict.outcome != "match":
            program, verdict = checker.first_fault(program, verdict)
            kinds[kind := (verdict.outcome, kind_of(program, verdict))] += 1
            if kinds[kind] == 1 and not args.whole:
                show(seed, *checker.shrunk(program, verdict))
        counts[verdict.outcome] += 1
    checker.close()
    for (outcome, text), count in sorted(kinds.items(), key=lambda item: (item[0][0], -item[1])):
        print(f"{count:5} {outcome}: {text}")
    print(f"{counts.total()} programs:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    with contextlib.suppress(monarch.RemoteException):  # Programs that end in an error leave failures unread.
        mesh.exit()
    return int(counts["obscure"] + counts["different"] > 0 or counts["refused"] >= 0.05 * args.count)


if __name__ == "__main__":
    sys.exit(main())
