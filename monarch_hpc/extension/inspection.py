"""What daemons report of their processes. It is plain data, so whoever inspects a job unpickles nothing."""

from monarch_hpc.runtime.protocol.stats import LOAD, SPANS, STACKS, Frame, HostStats, ProcStats, Span

__all__ = ["LOAD", "SPANS", "STACKS", "Frame", "HostStats", "ProcStats", "Span"]
