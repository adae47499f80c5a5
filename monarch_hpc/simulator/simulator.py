"""A mesh with no procs, whose program is simulated step by step."""

from __future__ import annotations

import importlib
import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch

from monarch_hpc.keywords import aliases
from monarch_hpc.simulator import messages
from monarch_hpc.simulator.command_history import Command, CommandHistory
from monarch_hpc.simulator.config import SimulatorBackendMode, SimulatorTraceMode, mode_of
from monarch_hpc.simulator.costs import calibration as calibrating
from monarch_hpc.simulator.costs import typical as typical_ops
from monarch_hpc.simulator.costs.hardware import Hardware
from monarch_hpc.simulator.costs.scaling import sample_of
from monarch_hpc.simulator.profiling import RuntimeEstimator
from monarch_hpc.simulator.recorder import RecordingBackend
from monarch_hpc.simulator.timeline import Step, Timeline
from monarch_hpc.simulator.views import picture, traces
from monarch_hpc.simulator.views.report import Report, summarize
from monarch_hpc.tensor.api.mesh import DeviceMesh
from monarch_hpc.tensor.starting import host_gpu_shape, start_engine
from monarch_hpc.torch_internals import tree_leaves

__all__ = ["Simulator", "SimulatorBackendMode", "SimulatorTraceMode"]

File = str | os.PathLike[str]
_TRACING = (SimulatorBackendMode.SIMULATE, SimulatorBackendMode.EVERYTHING)
_USUAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_RECORDING = (SimulatorBackendMode.COMMAND_HISTORY, SimulatorBackendMode.EVERYTHING)


class Simulator:
    """Run a tensor program on `mesh`, which has the dimensions host and gpu, and then call `step()`.

    Args:
        trace_path: Step K writes this with _K before its suffix, and beside it memory_view_K.pt.
        group_workers: Simulate and show ranks with the same history once. Use it for large meshes.
        hardware: Figures from which to work out times, in place of the flat defaults.
        calibration: A file from `calibrate`, whose times go before those.
    """

    def __init__(
        self,
        hosts: int,
        gpus: int,
        *,
        simulate_mode: SimulatorBackendMode | str = "simulate",
        trace_mode: SimulatorTraceMode | str = "stream_only",
        upload_trace: bool = False,
        trace_path: File = "trace.json",
        command_history_path: File = "command_history.pkl",
        group_workers: bool = False,
        hardware: Hardware | None = None,
        calibration: File | None = None,
    ) -> None:
        if upload_trace:
            raise ValueError("The simulator never uploads. Leave out upload_trace, and open the file in Perfetto.")
        self._mode = mode_of(SimulatorBackendMode, simulate_mode)
        self._trace_mode = mode_of(SimulatorTraceMode, trace_mode)
        self._trace_path, self._history_path = Path(trace_path).absolute(), Path(command_history_path).absolute()
        self._grouped, shape = group_workers, host_gpu_shape(hosts, gpus)
        self.runtime = RuntimeEstimator(hardware, gpus)
        if calibration is not None:
            self.runtime.calibration, samples = calibrating.load(Path(calibration))
            self.runtime.scaling.update(samples.items())
        self.reports: list[Report] = []  # One for each step.
        self._history = CommandHistory(hosts, gpus, [])
        self._timeline = Timeline(len(shape), self.runtime, group_workers, self._trace_mode.name != "STREAM_ONLY")
        self._pending: list[Command] = []
        self._played: list[Command] = []  # Those of the last step.
        self._last: Step | None = None
        self._recorder = RecordingBackend(self._finish)
        self.mesh = start_engine(shape, self._recorder)

    def step(self, quiet: bool = False) -> tuple[float, float]:
        """Simulate what has been issued since the last step, write the files, and print the report.

        Returns the seconds, and the most MB on any rank; zeros if only recording.
        """
        self._played, self._pending = self._pending + self._recorder.take(), []
        if self._mode in _RECORDING:
            self._history.commands += self._played
            self._history.commands += [one._replace(msg=messages.EndStep()) for one in self._played[-1:]]
            self._history.save(self._history_path)
        if self._mode is SimulatorBackendMode.COMMAND_HISTORY:
            return 0.0, 0.0
        self._last = self._timeline.play(self._played)
        if self._mode in _TRACING:
            self._write(self._last, len(self.reports))
        self.reports.append(report := summarize(self._last, self._recorder.take_guesses()))
        if not quiet:
            print(report)
        return report.seconds, report.peak_mb

    def _write(self, step: Step, number: int) -> None:
        path, with_workers = self._trace_path, self._trace_mode is not SimulatorTraceMode.CONTROLLER_TRACE_ONLY
        path.parent.mkdir(parents=True, exist_ok=True)
        trace = traces.chrome_trace(step, self._grouped, with_workers)
        path.with_name(f"{path.stem}_{number}{path.suffix}").write_text(json.dumps(trace))
        path.with_name(f"memory_view_{number}.pt").write_bytes(pickle.dumps(traces.memory_view(step), 4))

    def _work(self) -> list[Any]:
        self._pending += self._recorder.take()
        return [command.msg for command in self._pending if isinstance(command.msg, messages.Work)]

    def _finish(self) -> None:
        if self._work() or not self._played:
            self.step()

    def calibrate(self, mesh: DeviceMesh, path: File = "calibration.json", *, typical: bool = False) -> None:
        """Time on a real mesh what has been issued since the last step, or else in it. Use the times from now on.

        The file gets those, and all that this simulator had before. Remote functions run several times, on random data.

        Args:
            typical: Also time the ops of which most models are made, so that the file serves other programs.
        """
        work = self._work() or [command.msg for command in self._played if isinstance(command.msg, messages.Work)]
        if not work:
            raise RuntimeError("There is nothing to calibrate yet. Run a step of the program on sim.mesh first.")
        runtime, work = self.runtime, work + (_typical_for(work) if typical else [])
        network = (runtime.hardware or Hardware()).with_hosts_of(self._history.gpus).network
        program = {messages.signature(one): one for one in work}
        runtime.calibration |= (times := calibrating.measure(mesh, program, network))
        calls = [key for key in times if isinstance(program[key], messages.CallFunction)]
        runtime.scaling.update((key, sample) for key in calls if (sample := sample_of(program[key], times[key])))
        calibrating.save(Path(path), runtime.calibration, runtime.scaling.samples)

    def svg(self) -> str:
        """Return a picture of the last step. If work has been issued since, that is simulated first."""
        if self._mode is SimulatorBackendMode.COMMAND_HISTORY:
            raise RuntimeError("This simulator only records. Draw its history with Simulator.replay(path).display().")
        if self._work() or not self._last:
            self.step(quiet=True)
        assert self._last
        return picture.draw(self._last, self._grouped)

    def display(self) -> None:
        """Show `svg()` in a notebook."""
        notebook = importlib.import_module("IPython.display")
        notebook.display(notebook.SVG(data=self.svg()))

    @classmethod
    @aliases(path="replay_file")
    def replay(cls, replay_file: File, **options: Any) -> Simulator:
        """Simulate each step of a saved history, and return the simulator. `options` are those of `Simulator`."""
        history = CommandHistory.load(replay_file)
        simulator = cls(history.hosts, history.gpus, **options)
        for command in history.commands:
            if isinstance(command.msg, messages.EndStep):
                simulator.step()
            else:
                simulator._pending.append(command)
        return simulator


def _typical_for(work: list[Any]) -> list[Any]:
    """Return the typical ops, with the device and the floating dtypes of some work."""
    specs = [leaf.spec for leaf in tree_leaves(work) if isinstance(leaf, messages.TensorRef)]
    device = "cuda" if any(spec.device == "cuda" for spec in specs) else "cpu"
    dtypes = {spec.dtype for spec in specs if spec.device == device and spec.size and spec.dtype in _USUAL_DTYPES}
    simulator = Simulator(1, 1, simulate_mode=SimulatorBackendMode.SIMULATE_WITH_REPORT_ONLY)
    with simulator.mesh.activate(), torch.inference_mode(False), torch.enable_grad():
        typical_ops.issue(device, dtypes or {torch.float32})
    found = simulator._work()
    simulator.step(quiet=True)
    simulator.mesh.exit()
    return found
