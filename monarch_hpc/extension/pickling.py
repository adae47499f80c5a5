"""The pickler that knows the user's script, what it knows of functions, and raw memory as a buffer."""

from monarch_hpc.runtime.messaging.codec import is_codec
from monarch_hpc.runtime.pickling.functions import closed_over, globals_used_by, is_importable
from monarch_hpc.runtime.pickling.pickler import Pickler, open_value
from monarch_hpc.runtime.sockets.bulk import memory_at

__all__ = ["Pickler", "closed_over", "globals_used_by", "is_codec", "is_importable", "memory_at", "open_value"]
