"""A batch job's Python processes read the project as it was submitted, and write to it as it is.

Every file keeps its real path, so a write needs no help. A read gets the `archive`'s copy only if the user has changed
the file since, which `view` tells from a job's own change by the `journal`. `reads` and `writes` hook that into Python.

Each Python of the job imports this at its start, so it uses the standard library alone, and little of that.
"""

import os
from collections.abc import Mapping

ARCHIVE_VARIABLE = "MONARCH_SNAPSHOT"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

active_archive = ""  # The one that this process reads from. `activation` sets it, once.


def startup_path(env: Mapping[str, str]) -> dict[str, str]:
    """Return the PYTHONPATH with which a Python runs our `sitecustomize`."""
    others = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *(others if others != [""] else [])])}
