"""The daemon of a host, and the fork servers through which it starts procs."""
