"""The histories and the calibration of an earlier release."""

import json
import runpy

import pytest
from stored import STORED

import monarch_hpc as monarch
from monarch_hpc.simulator import Simulator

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


@pytest.mark.filterwarnings("ignore:.*could not be timed")
def test_the_ops_and_collectives_of_a_history_still_run_on_real_workers(timed_again):
    assert timed_again >= {key for key in keys_in(CALIBRATION) if "#" not in key}


@pytest.mark.filterwarnings("ignore:.*could not be timed")
@pytest.mark.xfail(strict=True, reason="their pickles name tensor.dispatch._from_bytes and tensor.remote.ByName")
def test_the_remote_functions_of_a_history_still_run_on_real_workers(timed_again):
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


@pytest.mark.xfail(strict=True, reason="the key of one is a hash of its pickle, which names modules that have moved")
def test_a_calibration_still_fits_the_remote_functions_of_its_program():
    report = report_with_the_calibration()
    assert (report.seconds, report.sources) == (0.00119125, {"calibration": 12})
