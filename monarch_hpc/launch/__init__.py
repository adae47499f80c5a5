"""Servers: sets of daemons that a scheduler starts, and the store in which controllers find them."""
