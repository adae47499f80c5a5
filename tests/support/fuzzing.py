"""Tools for seeded fuzzing. A parser must read any input, or refuse it with a message, in little time and space."""

import functools
import time
import tracemalloc

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

ODD = ["\n", "\0", "²", "٣", "\udcff", "9" * 5000, "999999999", "1e9", "nan", "'", '"', "\\", "/", "..", " "]
seeded = settings(max_examples=200, suppress_health_check=HealthCheck)


def bounded(test):
    """Fail an example that hangs or swells. Time is this thread's own, so a busy machine does not count."""

    @functools.wraps(test)
    def measured(*args, **kwargs):
        began = time.thread_time()
        tracemalloc.start()
        try:
            test(*args, **kwargs)
            assert tracemalloc.get_traced_memory()[1] < 50 << 20
        finally:
            tracemalloc.stop()
        assert time.thread_time() - began < 10

    return measured


def texts(*words):
    """Strings of a parser's own words reach further into it than random characters do. Long runs make it backtrack."""
    known = [*words, *ODD]
    word = st.integers(0, len(known) - 1).map(lambda at: known[at]) | st.integers(0, 99).map(str)
    run = st.lists(word, min_size=1, max_size=2).map(lambda unit: ("".join(unit) * 200)[:2000])
    return st.lists(st.sampled_from([word] * 9 + [run]).flatmap(lambda kind: kind), max_size=9).map("".join)
