"""What only a controller does: it starts a daemon, shows procs' output, and meets unhandled failures."""
