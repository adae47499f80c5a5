"""`ProcMesh.logging_option`."""

from __future__ import annotations

import logging
import math
import sys

from monarch_hpc.actor import ProcMesh
from monarch_hpc.extension import meshes, process
from monarch_hpc.extension.futures import Background, Future, wait


def _set_level(level: int) -> None:
    logging.getLogger().setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)
    sys.stdout.flush()
    sys.stderr.flush()
    process.drain_output_before_reply()


def _forward(procs: ProcMesh, is_on: bool, window: float | None) -> None:
    wait(meshes.set_forwarding(procs, is_on, window))


def apply(procs: ProcMesh, stream_to_client: bool, window: float | None, level: int) -> Future[None]:
    if not isinstance(level, int) or not 0 <= level <= 255:
        raise ValueError(f"Invalid logging level {level!r}. Give a number from 0 to 255, such as logging.INFO.")
    if window is not None and not (isinstance(window, int | float) and 0 <= window < math.inf):
        raise ValueError(f"aggregate_window_sec is a number of seconds, or None for no window, not {window!r}.")
    levels_set = meshes.run_on(procs, _set_level, level)

    def finish() -> None:
        wait(levels_set)
        wait(meshes.run_on(meshes.controller_procs(), _forward, procs, bool(stream_to_client), window or None))

    return Background("the procs to change their logging.", finish)
