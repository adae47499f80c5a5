"""The table of a process's handlers, and the table of calls to higher layers."""

import sys

import pytest

from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.runtime.protocol import wire

# All other messages are for processes. A new one must get a handler in `Runtime`, or be named here.
ONLY_FOR_DAEMONS = """
    Beat Bye Data FetchPiece Hello Invite Offer Piece VariablesRead
    Cast CastDone Control Define Drain GiveUp Guard InspectReply Leaving Printed ProcState Routed Spawn Subscribe Watch
"""


@pytest.mark.quick
def test_a_process_has_a_handler_for_each_message_that_it_can_get(result):
    in_controller, in_proc = result("""
        def handled():
            from monarch_hpc.runtime.execution.wiring import runtime
            return {kind.__name__ for kind in runtime().handlers}

        print((handled(), run(start(), handled)))
    """)
    for_processes = {kind.__name__ for kind in wire.Message.__subclasses__()} - set(ONLY_FOR_DAEMONS.split())
    assert in_controller == for_processes - {"Kill"}
    assert in_proc == for_processes - {"Output", "FailureSeen"}


@pytest.mark.parametrize("hook", Hook)
def test_each_hook_loads(hook):
    loaded = hook.load()
    assert callable(loaded) or loaded is sys.modules[hook.module]
