"""Predict the time and memory of a training step of a 7-billion-parameter transformer on 512 GPUs, with none.

python examples/simulate.py
python examples/simulate.py --hosts 640 --teraflops 900

The program is that of tensor_parallel.py, unchanged: tensor parallel within each host, and data parallel across them.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from tensor_parallel import Config, trainer

from monarch_hpc.simulator import Hardware, Simulator

GPUS_PER_HOST, SEQUENCES_PER_HOST = 8, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=64)
    parser.add_argument("--layers", type=int, default=34)
    parser.add_argument("--teraflops", type=float, default=Hardware.teraflops, help="what one GPU sustains")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="times from sim.calibrate() on real GPUs")
    parser.add_argument("--out", type=Path, default=Path("simulation"), metavar="FOLDER", help="for the traces")
    args = parser.parse_args()

    config = Config(4096, 32, args.layers, 32000, 2048, SEQUENCES_PER_HOST * args.hosts, "cuda", torch.bfloat16)
    parameters = config.width * (12 * config.layers * config.width + 2 * config.vocabulary + config.context)
    print(f"{parameters / 1e9:.1f} billion parameters on {args.hosts} hosts x {GPUS_PER_HOST} GPUs")
    source = f"the file {args.calibration}, and else " if args.calibration else ""
    print(f"GPU times come from {source}default figures ({args.teraflops:g} TFLOP/s), not from measurement here.\n")

    sim = Simulator(
        args.hosts,
        GPUS_PER_HOST,
        group_workers=True,
        hardware=Hardware(teraflops=args.teraflops),
        calibration=args.calibration,
        trace_path=args.out / "trace.json",
    )
    step = trainer(config, sim.mesh.rename(host="dp", gpu="tp"))
    step()
    sim.step(quiet=True)  # That one has also built the model and the optimizer's state.
    step()
    seconds, _ = sim.step()
    print(f"\n{config.batch * config.context / seconds:,.0f} tokens a second")
    print(
        f"Open {args.out / 'trace_1.json'} in Perfetto, and {args.out / 'memory_view_1.pt'} in torch's memory viewer."
    )


if __name__ == "__main__":
    main()
