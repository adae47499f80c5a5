"""Dealing tasks to hosts as `endpoint.map` does, and showing the progress."""

from monarch_hpc.runtime.base.progress import Bar
from monarch_hpc.runtime.protocol.dealer import BATCH_SECONDS, Deal, Dealer, DealtHost, DealtTask, Pace, Size, TaskNeeds
