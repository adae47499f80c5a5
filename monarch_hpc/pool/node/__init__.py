"""What runs on each host of a pool: its workers, and the agent that looks after them."""
