"""What runs in the procs: one actor for each rank, its streams, and their collectives."""
