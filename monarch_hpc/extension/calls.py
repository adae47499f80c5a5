"""Calls that no endpoint declares, and what lies behind an `Endpoint`."""

from monarch_hpc.actor.calls.endpoints import AnswerStream, after_queued_calls, describe_endpoint, run_in_turn
from monarch_hpc.actor.tensors import HoldsShards

__all__ = ["AnswerStream", "HoldsShards", "after_queued_calls", "describe_endpoint", "run_in_turn"]
