"""Servers: sets of daemons that a scheduler starts, and the store in which controllers find them.

A `JobSpec` goes from `run` or `commands` to a `scheduler`, or straight to `servers` if there is no queue. `node` runs
inside the job and writes its addresses to the `store`, where `client` reads them.
"""
