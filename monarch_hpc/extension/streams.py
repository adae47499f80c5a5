"""Plain connections between procs, for raw bytes. One end listens, and sends the other its `DialToken` in a call.

`dial` gives up after `CONNECT_TIMEOUT` seconds.
"""

from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol.wire import DialToken
from monarch_hpc.runtime.sockets.streams import CONNECT_TIMEOUT, OneShotListener, dial, limit_silence, receive_into

__all__ = ["CONNECT_TIMEOUT", "DialToken", "dial", "limit_silence", "listen", "receive_into"]


def listen() -> OneShotListener:
    """Listen for one connection, where other hosts reach this one."""
    return OneShotListener(runtime().messenger.host)
