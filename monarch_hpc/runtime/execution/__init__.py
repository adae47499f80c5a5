"""How a process runs actors: their mailboxes, ports, threads and loops, and the record of what they do."""
