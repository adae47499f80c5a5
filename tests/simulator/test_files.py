"""Modes, traces, memory views, histories and calibration files."""

import json
import os
import pickle
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from shell import EXAMPLES
from torch.cuda import _memory_viz

import monarch_hpc as monarch
from monarch_hpc.common import messages
from monarch_hpc.simulator import CommandHistory, SimulatorBackendMode, TimingType
from monarch_hpc.simulator.interface import Simulator


def program(sim):
    with sim.mesh.activate():
        x = torch.ones(500, 500)
        return (x @ x).reduce("gpu").slice_mesh(gpu=0).to_mesh(sim.mesh.slice(gpu=1))


@pytest.mark.parametrize(
    ("mode", "files"),
    [
        ("Simulate", ["memory_view_0.pt", "run_0.json"]),
        (SimulatorBackendMode.SIMULATE_WITH_REPORT_ONLY, []),
        ("command_history", ["history"]),
        ("EVERYTHING", ["history", "memory_view_0.pt", "run_0.json"]),
    ],
)
def test_exit_writes_the_files_of_the_mode(tmp_path, capsys, mode, files):
    sim = Simulator(1, 2, simulate_mode=mode, trace_path="out/run.json", command_history_path="out/history")
    program(sim)
    sim.mesh.exit()
    assert sorted(path.name for path in tmp_path.glob("out/*")) == files
    assert ("Simulated step: 220 us" in capsys.readouterr().out) == (mode != "command_history")


def test_bad_options():
    with pytest.raises(ValueError, match="never uploads"):
        Simulator(1, 1, upload_trace=True)
    with pytest.raises(ValueError, match="stream_only"):
        Simulator(1, 1, trace_mode="streams")
    with pytest.raises(ValueError, match="'gpu' needs a whole size"):
        Simulator(1, 0)


def test_torchs_own_tools_read_the_memory_view():
    sim = Simulator(1, 2)
    kept = program(sim)
    sim.step()
    sim.mesh.exit()
    assert sorted(os.listdir()) == ["memory_view_0.pt", "trace_0.json"]
    snapshot = pickle.loads(Path("memory_view_0.pt").read_bytes())
    assert [(one["device"], one["total_size"]) for one in snapshot["segments"]] == [(1, kept.nbytes)]
    assert snapshot["device_traces"][0][0]["frames"][0]["name"] == "program"
    text = _memory_viz.trace(snapshot)
    assert (text.count("cudaMalloc"), text.count("cudaFree")) == (7, 6)
    assert "total_allocated: 976.6KiB" in _memory_viz.segsum(snapshot)


def test_display_draws_the_step(monkeypatch):
    shown, sim = [], Simulator(1, 2)
    monkeypatch.setattr("IPython.display.display", shown.append)
    program(sim)
    sim.display()
    texts = [node.text for node in ElementTree.fromstring(shown[0].data) if node.tag.endswith("text")]
    assert {"220 us", "Device 1, main", "peak 3.0 MB"} <= set(texts)


def test_a_history_replays_step_by_step():
    live, recording = Simulator(1, 2), Simulator(1, 2, simulate_mode="command_history")
    for _ in range(2):
        kept = program(live), program(recording)
        live.step()
        assert recording.step() == (0, 0)
    history = CommandHistory.load("command_history.pkl")
    work = [one for one in history.commands if isinstance(one.msg, messages.CallFunction | messages.Reduce)]
    assert (history.world_size, list(work[0].ranks), work[1].msg.function) == (2, [0, 1], "aten.mm.default")
    assert work[0].timestamp < work[1].timestamp
    assert monarch.simulator.simulator.Simulator.replay("command_history.pkl").reports == live.reports
    assert [report.peak_mb for report in live.reports] == [3, 3 + kept[0].nbytes / 1e6]


def test_a_bad_history_gets_a_clear_error():
    sim = Simulator(1, 2, simulate_mode="command_history")
    program(sim)
    sim.step()
    good = Path("command_history.pkl").read_bytes()
    start = good.index(b"\n") + 1
    damage = [(good[:length], "cut short") for length in (0, 5, start + 3, len(good) - 1)]
    damage += [(pickle.dumps([1]), "no command history"), (good[:-2] + b"??", "damaged")]
    damage += [(good[:start] + b"\x09" + good[start + 1 :], "format version 9")]
    for data, text in damage:
        Path("bad").write_bytes(data)
        with pytest.raises(ValueError, match=f"bad .*{text}"):
            Simulator.replay("bad")


def test_calibration_replaces_the_defaults_and_is_kept_in_a_file():
    nap = monarch.remote(lambda seconds, group: __import__("time").sleep(seconds), propagate="inspect")
    broken = monarch.remote(lambda: 1 / 0, propagate="inspect")

    def run(sim):
        program(sim)
        with sim.mesh.activate():
            nap(0.01, sim.mesh.process_group("gpu")), broken()
            x = torch.ones(4, 6)
            x.reduce("gpu", scatter=True), x.reduce("gpu", "stack"), x.reduce_("gpu"), x.to_mesh(sim.mesh)

    sim = Simulator(1, 4)
    with monarch.local_mesh(gpus_per_host=2) as real:
        with pytest.raises(RuntimeError, match="nothing to calibrate"):
            sim.calibrate(real)
        run(sim)
        with pytest.raises(TypeError, match="real procs"):
            sim.calibrate(sim.mesh)
        with pytest.warns(UserWarning, match=r"1 of 11 could not be timed(.|\n)*ZeroDivisionError"):
            sim.calibrate(real)
        if not torch.cuda.is_available():
            with (other := Simulator(1, 1)).mesh.activate(), pytest.raises(RuntimeError, match="no GPU"):
                torch.ones(1, device="cuda"), other.calibrate(real)
    seconds, _ = sim.step()
    assert seconds > 0.01
    assert sim.reports[0].sources == {"calibration": 10, "flat defaults": 1}
    later = Simulator(1, 4, calibration="calibration.json")
    run(later)
    assert later.step()[0] == seconds
    later.runtime.set_custom_timing({TimingType.CALL_FUNCTION: 0})
    run(later)
    later.step()
    assert later.reports[1].sources == {"calibration": 6, "custom timings": 5}


GOOD = {"format": "monarch-hpc calibration", "version": 1, "nanoseconds": {"op": 5}}


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (json.dumps(GOOD)[:-9], "cut short"),
        ("\udc80\x05", "no calibration file"),
        ('{"traceEvents": []}', "no calibration file"),
        ("[]", "no calibration file"),
        (json.dumps({**GOOD, "version": 3}), "format version 3"),
        (json.dumps({**GOOD, "version": 2, "amounts": {"op": ["add", "cpu", 0]}}), "damaged"),
        (json.dumps({**GOOD, "nanoseconds": {"op": "fast"}}), "damaged"),
    ],
)
def test_a_bad_calibration_file_gets_a_clear_error(content, text):
    Path("bad").write_bytes(os.fsencode(content))
    with pytest.raises(ValueError, match=f"bad .*{text}.*sim.calibrate"):
        Simulator(1, 1, calibration="bad")


def test_the_example_simulates_512_gpus(sh):
    output = sh.run("python", EXAMPLES / "simulate.py").stdout
    assert "7.1 billion parameters on 64 hosts x 8 GPUs" in output
    assert "not from measurement here" in output
    # Each rank keeps an eighth of the layers, with gradients and AdamW's two moments, at 2 bytes.
    assert 7100 < float(re.search(r"at most (\S+) MB", output)[1].replace(",", "")) < 80_000
    assert "Device 0 [0-511]" in (sh.folder / "simulation/trace_1.json").read_text()
