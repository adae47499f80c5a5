"""SLURM itself: its commands, the text of a batch script, and the ranks of one `srun`."""
