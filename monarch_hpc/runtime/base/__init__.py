"""What the rest of the runtime stands on: the operating system, keys, addresses, imports, frames and futures."""
