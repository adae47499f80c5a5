"""Ranks and exceptions, written as the runtime's own messages write them."""

from monarch_hpc.runtime.calls.reports import format_ranks
from monarch_hpc.runtime.calls.tracebacks import format_exception, summary, with_source

__all__ = ["format_exception", "format_ranks", "summary", "with_source"]
