"""Values as bytes, by the pickler that knows the user's script; ranks, exceptions and output as we show them."""

from monarch_hpc.runtime.base.redraws import Redraws
from monarch_hpc.runtime.calls.reports import format_ranks
from monarch_hpc.runtime.calls.tracebacks import format_exception, summary, with_source
from monarch_hpc.runtime.messaging.codec import ATOMS, is_codec
from monarch_hpc.runtime.pickling.base import BasePickler, global_of
from monarch_hpc.runtime.pickling.exceptions import stand_in
from monarch_hpc.runtime.pickling.functions import (
    closed_over,
    globals_of,
    globals_used_by,
    is_importable,
    submodules_of,
)
from monarch_hpc.runtime.pickling.namespaces import namespace_of
from monarch_hpc.runtime.pickling.pickler import ANYONE, CONTROLLER, Pickler, Prelude, Wanted, loads, open_value
from monarch_hpc.runtime.sockets.memory import memory_at
