"""Hosts and procs: finding them, starting them, and the handles to their meshes."""
