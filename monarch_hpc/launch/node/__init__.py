"""What runs inside the job, on its nodes: the verbs of its script, each host's daemon, and the ranks of an srun."""
