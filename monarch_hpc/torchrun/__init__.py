"""`monarch torchrun`: runs a script that was written for `torchrun`, and starts it again after a failure.

The modules here are the controller. `agent` is its actor on each node, and `worker` runs inside each rank.
"""
