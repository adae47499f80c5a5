"""Race `monarch torchrun` against torchrun: one unchanged script, with one rank killed once.

It needs torch and transformers, and for the workload `lightning` that too. Lower figures are better. With --bars, the
status is 1 if a speed-up on the workload `llama` is under its bar.

With --nodes it times the recovery from a dead node instead, which torchrun cannot do without a new job. Run that as
root, after `scripts/slurm-lab up 3`: two nodes train, and the third is a spare.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAB = str(Path(__file__).resolve().parents[1] / "slurm-lab")
LAUNCHERS = {"ours": ["monarch_hpc", "torchrun"], "torchrun": ["torch.distributed.run"]}
BARS = {"launch to first step, s": 2, "death to next step, s": 10, "one step, ms": 0.9}
NODE_BAR = 15

# Each workload's imports, and the rest of its `model` and `loss`.
WORKLOADS = {
    "llama": (
        "from transformers import LlamaConfig, LlamaForCausalLM",
        "sizes = dict(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2)\n"
        "model = wrap(LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4)))\n"
        "loss = lambda: model(tokens := torch.randint(256, (4, 32)), labels=tokens).loss",
    ),
    "plain": (
        "",
        "model = wrap(torch.nn.Linear(512, 512))\nloss = lambda: model(torch.randn(64, 512)).square().mean()",
    ),
}
WORKLOADS["lightning"] = "import lightning", WORKLOADS["plain"][1]
TRAIN = """
import os, signal, statistics, sys, time
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as wrap
{0}

def note(name, value):
    with open(name, "w") as file:
        file.write(str(value))

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# torchrun keeps one store through all attempts, so a rank could read the address of a dead peer.
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
{1}
optimizer, times = torch.optim.AdamW(model.parameters()), []
while (step := len(times)) < 200 or attempt == 0:
    began = time.time()
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.time() - began)
    if step == 0 and rank == 0:
        note(f"first{{attempt}}", time.time())
    if step == 20 and rank == size - 1 and attempt == 0 and "kill" in sys.argv:
        note("death", time.time())
        os.kill(os.getpid(), signal.SIGKILL)
if rank == 0:
    note("step", statistics.median(times))
dist.destroy_process_group()
"""


def measure(launcher: list[str], workload: str, ranks: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TRAIN.format(*WORKLOADS[workload]))
        flags = ["--standalone", "--nproc-per-node", str(ranks), "--max-restarts", "1", "train.py", "kill"]
        began = time.time()
        done = subprocess.run([sys.executable, "-m", *launcher, *flags], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stderr[-2000:]}\n{launcher[0]} failed the workload {workload}.")
        first, again, death, step = (float(Path(folder, n).read_text()) for n in ("first0", "first1", "death", "step"))
    return [first - began, again - death, step * 1e3]


def race(workload: str, ranks: int, rounds: int) -> list[str]:
    """Print one workload's rows, and return those that are under their bars."""
    results = [[measure(launcher, workload, ranks) for launcher in LAUNCHERS.values()] for _ in range(rounds)]
    print(f"{f'{workload}, {ranks} ranks':28}{'ours':>10}{'torchrun':>10}{'speed-up':>10}{'bar':>6}")
    short = []
    for row, (figure, bar) in enumerate(BARS.items()):
        ours, peer = (statistics.median(result[side][row] for result in results) for side in (0, 1))
        print(
            f"{figure:28}{ours:10.2f}{peer:10.2f}{peer / ours:9.1f}x{bar if workload == 'llama' else '':6}", flush=True
        )
        if workload == "llama" and peer / ours < bar:
            short.append(f"{figure} {peer / ours:.2f}x < {bar}x")
    return short


def recover(workload: str, blow: str) -> float:
    """Return the seconds from the blow to node2 until the next step."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o777)
        Path(folder, "train.py").write_text(TRAIN.format(*WORKLOADS[workload]))
        flags = ["-s", "slurm", "--nnodes", "2", "--nproc-per-node", "2", "--spares", "1", "train.py"]
        command = [LAB, "run", "-u", "user1", sys.executable, "-m", *LAUNCHERS["ours"], *flags]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while not Path(folder, "first0").exists() and run.poll() is None:
                time.sleep(0.05)
            struck = time.time()
            subprocess.run([LAB, blow, "node2"], check=True)
        for verb in ("fail", "heal"):
            subprocess.run([LAB, verb, "node2"], check=True)
        if run.returncode:
            sys.exit(f"The workload {workload} did not outlive its node.")
        return float(Path(folder, "first1").read_text()) - struck


def time_nodes(workload: str, rounds: int) -> list[str]:
    short = []
    for blow in ("fail", "cut"):
        seconds = statistics.median(recover(workload, blow) for _ in range(rounds))
        print(f"{workload}, {blow}: {seconds:.1f} s from a node's death to the next step", flush=True)
        if seconds >= NODE_BAR:
            short.append(f"{workload}, {blow} {seconds:.1f} s >= {NODE_BAR} s")
    return short


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=["llama"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nodes", action="store_true")
    parser.add_argument("--bars", action="store_true")
    options, short = parser.parse_args(), []
    for name in options.workloads:
        short += time_nodes(name, options.rounds) if options.nodes else race(name, options.ranks, options.rounds)
    print("; ".join(short) or "every bar holds")
    return options.bars and bool(short)


if __name__ == "__main__":
    sys.exit(main())
