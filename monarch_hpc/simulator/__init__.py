"""Predict a tensor program's time and memory without running it.

`recorder` takes the commands that workers would get, and `messages` describes each to `profiling`, which says how long
it takes, with the help of `costs`. `timeline` plays them on a virtual clock, and `views` show the outcome.
"""

from monarch_hpc.simulator.command_history import CommandHistory
from monarch_hpc.simulator.communication_model import NetworkConfig
from monarch_hpc.simulator.config import SimulatorBackendMode, SimulatorTraceMode, set_meta
from monarch_hpc.simulator.costs.hardware import Hardware
from monarch_hpc.simulator.profiling import RuntimeEstimator, RuntimeProfiler, TimingType
from monarch_hpc.simulator.simulator import Simulator
from monarch_hpc.simulator.views.report import Report

__all__ = [
    "CommandHistory",
    "Hardware",
    "NetworkConfig",
    "Report",
    "RuntimeEstimator",
    "RuntimeProfiler",
    "Simulator",
    "SimulatorBackendMode",
    "SimulatorTraceMode",
    "TimingType",
    "set_meta",
]
