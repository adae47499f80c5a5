"""The ways in which a buffer's bytes can travel."""
