"""Processes and messages. Nothing here knows of SLURM jobs, or of what a tensor means."""
