"""What every process needs to make calls and own meshes: its node, futures and supervision."""
