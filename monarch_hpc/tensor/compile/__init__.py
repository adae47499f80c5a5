"""Blocks of commands that are sent together, or recorded and replayed: `coalescing` and `compile`."""
