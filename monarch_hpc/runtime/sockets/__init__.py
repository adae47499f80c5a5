"""How bytes travel: ZeroMQ, plain streams and shared memory, and the loop that waits on them."""
