#!/bin/bash
# A hand-written job: `monarch run` uses the nodes that sbatch gave it. Submit it from the project's root,
# with the environment that has monarch-hpc active:  sbatch scripts/train.sbatch --steps 1000
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --no-kill  # Or SLURM ends the job when any node dies, and spares are of no use.
#SBATCH --time=30

monarch run examples/train_ddp.py "$@"
