"""Time the launch layer on a real cluster. Run it on a login node, as an ordinary user, with two nodes idle.

    scripts/slurm-lab run -u user1 python scripts/benchmarks/bench_launch.py [--peer PYTHON_WITH_TORCHMONARCH]

Every way is timed from the start of the user's command to the first reply of 2 nodes x 2 procs, so the interpreter's
start and all imports count. The ways take turns, so that a busy moment hits them alike.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import sys, time
from {package} import job
from {package}.actor import Actor, endpoint

class Worker(Actor):
    @endpoint
    def ping(self):
        return 1

hosts = {hosts}
replies = hosts.spawn_procs(per_host=dict(gpus=2)).spawn("workers", Worker).ping.call().get()
print("replied", time.time(), flush=True)
assert len(list(replies.values())) == 4
time.sleep(float(sys.argv[1]))
"""
NAME = f"bench-{os.urandom(4).hex()}"
OWN_JOB = f'job.SlurmJob(dict(m=2), python_exe=sys.executable, job_name="{NAME}").state(cached_path=None).m'

# torchmonarch reads `squeue --json` in the shape that SLURM 23.11 and later print.
SQUEUE = """#!{python}
import json, subprocess, sys

def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()

if "--json" not in sys.argv:
    sys.exit(subprocess.call(["{squeue}", *sys.argv[1:]]))
job_id = next(word.rpartition("=")[2] for word in sys.argv if word.rpartition("=")[2].isdecimal())
state, *nodes = ask("{squeue}", "-h", "-t", "all", "-j", job_id, "-o", "%T %N")
names = ask("scontrol", "show", "hostnames", *nodes) if nodes else []
resources = dict(nodes=dict(allocation=[dict(name=name) for name in names]))
print(json.dumps(dict(jobs=[dict(job_id=int(job_id), job_state=[state], job_resources=resources)])))
"""
MONARCH = [sys.executable, "-m", "monarch_hpc"]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def clear_the_queue() -> None:
    """Cancel this benchmark's jobs, and wait until their nodes are free."""
    while ours := re.findall(rf"^(\d+) {NAME}", output_of("squeue", "-h", "--me", "-o", "%i %j"), re.MULTILINE):
        output_of("scancel", "--quiet", *ours)
        time.sleep(0.3)
    time.sleep(random.uniform(0.2, 1.2))  # Out of step with the scheduler's one-second cycle.


def bare_job() -> float:
    output = Path(f"bare-{time.time_ns()}.out")
    began = time.time()
    output_of("sbatch", "-N2", "--exclusive", f"--job-name={NAME}", f"--output={output}", "--wrap", "srun hostname")
    while not (output.exists() and len(output.read_text().split()) == 2):
        time.sleep(0.005)
    return time.time() - began


def first_reply(command: list[str], env: dict[str, str] | None = None, then_kill: bool = False) -> float:
    with open("errors.log", "w+") as errors:
        began = time.time()
        arguments = [*command, "100" if then_kill else "0"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=errors, text=True, env=env) as process:
            line = next((line for line in process.stdout or () if line.startswith("replied")), None)
            if then_kill:
                process.kill()
        if line is None:
            sys.exit(f"{' '.join(command)} failed:\n{Path(errors.name).read_text()}")
    return float(line.split()[1]) - began


def reattach(rounds: int) -> list[float]:
    """Time controllers that each start as soon as the last has been killed with SIGKILL."""
    handle = output_of(*MONARCH, "create", "--name", NAME, "--mesh", "m:2")
    times = [first_reply([*MONARCH, "run", "--server", handle, "ours.py"], then_kill=True) for _ in range(rounds + 1)]
    clear_the_queue()
    return times[1:]


def measure(rounds: int, peer: str | None) -> dict[str, list[float]]:
    Path("ours.py").write_text(SCRIPT.format(package="monarch_hpc", hosts="job.connect().m"))
    Path("ours_job.py").write_text(SCRIPT.format(package="monarch_hpc", hosts=OWN_JOB))
    run = [*MONARCH, "run", "-s", "slurm", "--name", NAME, "--mesh", "m:2", "ours.py"]
    ways = {
        "sbatch of srun hostname": bare_job,
        "monarch run -s slurm": lambda: first_reply(run),
        "monarch_hpc SlurmJob": lambda: first_reply([sys.executable, "ours_job.py"]),
    }
    if peer:
        Path("peer.py").write_text(SCRIPT.format(package="monarch", hosts=OWN_JOB))
        Path("squeue").write_text(SQUEUE.format(python=f"{sys.executable} -IS", squeue=output_of("which", "squeue")))
        Path("squeue").chmod(0o755)
        env = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
        ways["torchmonarch SlurmJob"] = lambda: first_reply([peer, "peer.py"], env)
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            times[name].append(way())
            clear_the_queue()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has torchmonarch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=Path.home()) as folder:
        os.chdir(folder)
        times, again = measure(args.rounds, args.peer), reattach(args.rounds)
    bare = statistics.median(next(iter(times.values())))
    print(f"{'seconds':26}{'median':>8}{'least':>8}{'most':>8}{'added':>8}")
    for name, found in {**times, "reattach after kill -9": again}.items():
        median = statistics.median(found)
        added = f"{median - bare:8.2f}" if name in times else ""
        print(f"{name:26}{median:8.2f}{min(found):8.2f}{max(found):8.2f}{added}")


if __name__ == "__main__":
    main()
