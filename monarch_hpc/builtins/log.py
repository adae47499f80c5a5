"""Logging on each worker of the active mesh."""

import logging
from typing import Any

from monarch_hpc.tensor.api.remote import remote

logger = logging.getLogger(__name__)


@remote(propagate="inspect")
def log_remote(msg: object, *args: Any, level: int = logging.WARNING, **options: Any) -> None:
    """Log `msg % args`, where a distributed tensor is each worker's shard."""
    logger.log(level, msg, *args, **options)


@remote(propagate="inspect")
def set_logging_level_remote(level: int) -> None:
    logger.setLevel(level)
    if not logger.hasHandlers():  # Logging's last resort shows only warnings.
        logger.addHandler(logging.StreamHandler())
