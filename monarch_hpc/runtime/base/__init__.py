"""What the rest of the runtime stands on: the operating system, keys, addresses, imports and frames."""
