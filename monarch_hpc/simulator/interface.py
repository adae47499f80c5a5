"""Monarch's path for the simulator."""

from monarch_hpc.simulator import Simulator, SimulatorBackendMode, SimulatorTraceMode, set_meta

__all__ = ["Simulator", "SimulatorBackendMode", "SimulatorTraceMode", "set_meta"]
