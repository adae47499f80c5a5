"""Asking daemons about their processes. The answers are plain data, so whoever inspects a job unpickles nothing.

`STACKS`, `LOAD` and `SPANS` say what to ask for. A `Frame` and a `Span` are tuples, and `Malformed` is the exceptions
of decoding damaged stats.

An actor that only looks after processes of its own may have `monarch stacks` show those in place of its proc. Its
method `__stacks__` is called on another thread, and returns a `concurrent.futures.Future` of their `ProcStats`, which
has half a second.
"""

from monarch_hpc.runtime.daemon.inspect_client import InspectClient, InspectedProc, JobStats
from monarch_hpc.runtime.protocol.stats import (
    LOAD,
    SPANS,
    STACKS,
    Frame,
    HostStats,
    Inside,
    ProcStats,
    Span,
    Thread,
    parse_dump,
    printable,
)
from monarch_hpc.runtime.protocol.wire import Malformed
