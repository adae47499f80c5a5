"""The controller's side of an engine: its records of shards, the shapes of results, and the queue of commands."""
