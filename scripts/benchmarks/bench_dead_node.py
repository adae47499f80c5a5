"""Time how examples/resume.py recovers from a dead node. Run it as root, after `scripts/slurm-lab up 4`.

Three nodes train, and the fourth is a spare. `fail` kills the node that runs the batch script, and `cut` silences it.
"""

from __future__ import annotations

import argparse
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAB = str(ROOT / "scripts" / "slurm-lab")
RUN = [sys.executable, "-m", "monarch_hpc", "run", "-s", "slurm", "--mesh", "trainers:3", "--spares", "1"]
TRAIN = [str(ROOT / "examples" / "resume.py"), "--steps", "100000", "--save-every", "5", "--procs", "1"]


def moment_of(text: str, lines: Iterator[str]) -> float:
    if not any(line.startswith(text) for line in lines):
        sys.exit(f"The training ended before it printed {text!r}.")
    return time.monotonic()


def recover(blow: str, folder: str) -> tuple[float, float]:
    """Return the seconds from the blow to the controller's error, and to the next checkpoint."""
    command = [LAB, "run", "-u", "user1", *RUN, *TRAIN]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        assert run.stdout
        struck = moment_of("step", run.stdout)
        subprocess.run([LAB, blow, "node1"], check=True)
        noticed, resumed = moment_of("recovering from a failure on node1", run.stdout), moment_of("step", run.stdout)
        run.send_signal(signal.SIGTERM)
    for verb in ("fail", "heal"):
        subprocess.run([LAB, verb, "node1"], check=True)
    return noticed - struck, resumed - struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"{'median seconds':16}{'error':>8}{'training':>10}")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o777)
        for blow in ("fail", "cut"):
            noticed, resumed = zip(*(recover(blow, folder) for _ in range(rounds)), strict=True)
            print(f"{blow:16}{statistics.median(noticed):8.1f}{statistics.median(resumed):10.1f}", flush=True)


if __name__ == "__main__":
    main()
