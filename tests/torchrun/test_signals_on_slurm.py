"""What SLURM's signals, a preemption and the time limit do to a run, wherever it was started."""

import pytest
from torchrun_lab import Run

pytestmark = pytest.mark.slurm

PLACES = [("batch", 2), ("sbatch", 2), ("srun", 2), ("sbatch", 1)]
EVERY_PROCESS = "ProctrackType=proctrack/linuxproc"


def started(*runs):
    for run in runs:
        run.hosts(0)
    return runs


def preempt(lab):
    lab.shell("user2").run("sbatch", "-p", "urgent", f"-N{len(lab.nodes)}", "--exclusive", "--wrap", "true")


def of_ranks(run, attempt=0):
    return {tuple(event for event in events if "worker" not in event) for events in run.events(attempt)}


@pytest.mark.parametrize("site", ["", EVERY_PROCESS])
def test_scancel_reaches_each_rank_once_and_leaves_it_time_to_save(lab, site):
    user = lab.up(2, conf=f"KillWait=30\n{site}")
    runs = started(*(Run(user, *place, "--requeue") for place in PLACES))
    user.run("scancel", *(run.id for run in runs))
    lab.assert_clean()
    for run in runs:
        assert of_ranks(run) == {("SIGTERM", "saved")}, run.name
        assert site or "worker" not in str(run.notes(0))
        assert (lab.field(run.id, "State"), lab.field(run.id, "RestartCnt")) == ("CANCELLED", "0")
        assert "next line" not in run.output


def test_a_signal_that_the_user_asks_slurm_for_reaches_each_rank_once(lab):
    user = lab.up(2)
    to_steps = started(*(Run(user, *place) for place in PLACES))
    to_shell = started(Run(user, "batch", 2), Run(user, "exec", 2), Run(user, "exec", 1))
    user.run("scancel", "--signal=USR1", *(run.id for run in to_steps))  # As `#SBATCH --signal=USR1@90` does.
    user.run("scancel", "--signal=USR1", "--batch", *(run.id for run in to_shell))  # As with `B:`.
    lab.assert_clean()
    for run in *to_steps, *to_shell:
        assert {tuple(events) for events in run.events(0)} == {("SIGUSR1", "saved")}, run.name
    assert [lab.field(run.id, "State") for run in to_shell] == ["COMPLETED"] * 3


@pytest.mark.parametrize(("site", "grace"), [(EVERY_PROCESS, 60), ("", 0)])
def test_a_preempted_job_saves_and_runs_again(lab, site, grace):
    user = lab.up(2, conf=f"KillWait=30\nPreemptMode=CANCEL\n{site}")  # So SLURM itself requeues nothing.
    lab("run", "scontrol", "update", "PartitionName=batch", f"GraceTime={grace}")
    runs = started(*(Run(user, *place, "--requeue") for place in PLACES))
    preempt(lab)
    lab.assert_clean()
    for run in runs:
        # With no grace time, SLURM itself sends two.
        assert {events[-2 * (not grace) :] for events in of_ranks(run)} == {("SIGTERM", "saved")}, run.name
        assert of_ranks(run, 1) == {()}, run.name
        assert run.output.count("next line") == run.output.count("next line after 0") == (run is not runs[0])
    assert user.json("info", runs[0].id)["state"] == "SUCCEEDED"  # SLURM 24.11 goes on saying PREEMPTED.


def test_a_preempted_job_does_not_count_as_finished_and_runs_again_only_if_asked(lab):
    user = lab.up(2)
    lab("run", "scontrol", "update", "PartitionName=batch", "GraceTime=60")
    again, batch, own, other_signal = started(
        Run(user, "batch", 2, "--requeue"),
        Run(user, "batch", 2, "--max-restarts=2"),
        Run(user, "sbatch", 1, sbatch=["--no-requeue"]),
        Run(user, "srun", 2, "--signal=USR1", sbatch=["--no-requeue"], args=()),
    )
    preempt(lab)
    lab.assert_clean()
    assert (user.json("info", again.id)["state"], lab.field(again.id, "RestartCnt")) == ("SUCCEEDED", "1")
    assert batch.events(0) == [["SIGTERM", "saved"]] * 2 and not batch.notes(1)
    assert user.json("info", batch.id)["state"] in ("FAILED", "CANCELLED")
    assert own.events(0) == [["SIGTERM", "saved"]] and "next line after 143" in own.output
    assert other_signal.events(0) == [["SIGUSR1", "saved"]] * 2 and "next line after 138" in other_signal.output


def test_the_time_limit_requeues_a_job_until_it_finishes_or_has_had_its_requeues(lab):
    user = lab.up(2)
    flags, limit = ["--requeue", "--signal=USR1", "-cfg", "notice=4:40"], ["--time=5"]
    runs = started(
        *(Run(user, *place, *flags, sbatch=limit) for place in [("srun", 2), ("sbatch", 1)]),
        endless := Run(user, "batch", 2, *flags, "--max-requeues=1", sbatch=limit, endless=9),
    )
    lab.assert_clean()
    for run in runs:
        assert of_ranks(run) == {("SIGUSR1", "saved")}, run.name
        assert of_ranks(run, 1) == {("SIGUSR1", "saved") if run is endless else ()}, run.name
        assert run is endless or run.output.count("next line") == run.output.count("next line after 0") == 1
    assert "--max-requeues" in endless.output
    assert (lab.field(endless.id, "State"), lab.field(endless.id, "RestartCnt")) == ("FAILED", "1")
