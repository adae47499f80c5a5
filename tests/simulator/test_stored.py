"""The histories and the calibration of an earlier release."""

import json
import pickle
import runpy

import pytest
import torch
from stored import STORED

import monarch_hpc as monarch
from monarch_hpc.opaque_module import OpaqueModule
from monarch_hpc.simulator import Simulator, stored_names

HISTORY, CALIBRATION = STORED / "simulator/history.pkl", STORED / "simulator/calibration.json"


def test_a_history_of_the_first_release_replays():
    (report,) = Simulator.replay(STORED / "simulator/small_history.pkl").reports
    assert (report.seconds, report.peak_mb, report.sources) == (0.00018, 0.786432, {"flat defaults": 9})


def test_a_history_gives_the_reports_that_it_gave_without_and_with_its_calibration(capsys):
    (plain,) = Simulator.replay(HISTORY).reports
    (calibrated,) = Simulator.replay(HISTORY, calibration=CALIBRATION).reports
    assert capsys.readouterr().out == (STORED / "printed/replay.txt").read_text()
    assert (plain.seconds, plain.ranks) == (0.000301, [(0.049156, 0.0001, 0.0002, 1e-06)] * 2)
    assert (calibrated.seconds, calibrated.ranks) == (0.00119125, [(0.049156, 0.00016105, 0.0010292, 1e-06)] * 2)


@pytest.fixture(scope="module")
def timed_again(tmp_path_factory):
    """The keys that a calibration of the history gets today. Only this unpickles the functions in a history."""
    path = tmp_path_factory.mktemp("calibration") / "new.json"
    sim = Simulator.replay(HISTORY, simulate_mode="simulate_with_report_only")
    with monarch.local_mesh(gpus_per_host=2) as real:
        sim.calibrate(real, path)
    return keys_in(path)


def keys_in(path):
    return set(json.loads(path.read_text())["nanoseconds"])


def test_the_ops_and_remote_functions_of_a_history_still_run_on_real_workers(timed_again):
    assert timed_again == keys_in(CALIBRATION)


def report_with_the_calibration():
    sim = Simulator(hosts=1, gpus=2, calibration=CALIBRATION)
    runpy.run_path(str(STORED / "simulator/simulate.py"))["train_step"](sim.mesh)
    sim.step()
    return sim.reports[0]


def test_a_calibration_still_fits_the_ops_and_collectives_of_its_program():
    report = report_with_the_calibration()
    assert report.sources["calibration"] >= 10
    assert [rank.communication for rank in report.ranks] == [0.0010292] * 2


def test_a_calibration_still_fits_the_remote_functions_of_its_program():
    assert report_with_the_calibration().sources == {"calibration": 12}


def test_the_first_releases_keys_of_uploads_fit_only_their_own_shapes_and_dtypes():
    sim = Simulator(hosts=1, gpus=2)
    sim.runtime.calibration = {f"torch.tensor#{key}()": 1 for key in ("be875cce5c6e", "7f4b98c2ec2a", "80e4192bfba7")}
    with sim.mesh.activate():
        for values in (1.5, [[1, 2]], [], [[1.0, 2.0]], [1, 2]):
            torch.tensor(values)
    sim.step()
    assert sim.reports[0].sources == {"calibration": 3, "flat defaults": 2}


def test_the_keys_of_the_engines_own_functions_do_not_depend_on_its_folders():
    keys = [
        "torch.tensor#1444756a36bf()",
        "rank#0e5900e4a859()",
        "indexing#a79334a09633(cpu.float32[2]/[1], cpu.int64[]/[])",
        "torch.neg#5ac24b89d0f7(cpu.float32[2]/[1])",
        "_construct#88fe7f1a8be8()",
        "the generator's state#9ff16c55c1c1()",
        "_VariableFunctionsClass.neg#1311b86a5d06(cpu.float32[2]/[1])",
    ]
    sim = Simulator(hosts=1, gpus=2)
    sim.runtime.calibration = dict.fromkeys(keys, 1)
    with sim.mesh.activate():
        tensor = torch.tensor([1.0, 2.0])
        tensor[sim.mesh.rank("gpu")]
        with torch.autocast("cpu"):
            monarch.remote("torch.neg", propagate=torch.neg)(tensor)
        OpaqueModule("torch.nn.Linear", 2, 2)
        torch.get_rng_state()
        monarch.remote(torch.neg, propagate=torch.neg)(tensor)
    sim.step()
    assert sim.reports[0].sources == {"calibration": len(keys)}


def test_a_payload_with_definitions_and_several_frames_loads_under_the_current_names():
    value = [monarch.OpaqueRef, bytes(1 << 17), monarch.Stream]
    payload = b"D" + pickle.dumps(monarch.DeviceMesh, 5) + pickle.dumps(value, 5)
    stored = stored_names.for_checksum(payload)
    assert b"monarch_hpc.tensor.opaque" in stored
    assert b".api." not in stored
    assert stored_names.for_loading(stored) == payload


def test_the_functions_by_which_histories_rebuild_a_scripts_functions_keep_their_names():
    for name in ("_make_function", "_fill_function"):
        assert callable(pickle.loads(f"cmonarch_hpc.runtime.pickling.functions\n{name}\n.".encode()))
