"""How a process runs actors: their mailboxes, threads and loops. `wiring.py` joins all the parts of a process."""
