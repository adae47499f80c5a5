"""Making futures, and using them without the warning that `Future.get` gives under an event loop."""

from monarch_hpc.runtime.base.future import (
    Background,
    Future,
    Promise,
    finished,
    following,
    gather,
    on_done,
    outcome,
    then,
    wait,
    wait_all,
)
from monarch_hpc.runtime.sockets.loop import Timers
