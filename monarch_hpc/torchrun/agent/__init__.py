"""The actor that runs one node's ranks, as torchrun's agent does."""
