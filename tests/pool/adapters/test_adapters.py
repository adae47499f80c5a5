"""joblib, Hydra and submitit, each with only the change that the manual shows."""

import json
import sys

import pytest
from pools import notes, script

JOBLIB = """
import joblib, monarch_hpc.pool

def work(n):
    note("events", "begin")
    time.sleep(0.02)
    note("events", "end")
    return 6 // n, socket.gethostname(), os.getpid()

assert type(joblib.parallel.get_active_backend()[0]).__name__ == "LokyBackend"
with joblib.parallel_config(backend="monarch", cpus=0.25):
    print(joblib.effective_n_jobs(-1))
    results = joblib.Parallel(n_jobs=2, return_as="generator")(joblib.delayed(work)(n) for n in [1, 2, 3] * 9)
    assert [(n, pid != os.getpid()) for n, _, pid in results] == [(6, True), (3, True), (2, True)] * 9
    running = [0]
    for (event,) in notes("events"):
        running.append(running[-1] + (1 if event == "begin" else -1))
    assert max(running) <= 2
    for outer in joblib.Parallel(n_jobs=2, return_as="generator")(joblib.delayed(work)(1) for _ in range(6)):
        assert joblib.Parallel(n_jobs=2)([joblib.delayed(abs)(-1)]) == [1]
    try:
        joblib.Parallel(n_jobs=-1)([joblib.delayed(time.sleep)(1000), joblib.delayed(work)(0)])
    except ZeroDivisionError:
        print("raised")
"""

HYDRA = """
import hydra, logging

@hydra.main(version_base=None, config_path=None)
def main(cfg):
    folder = Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)
    if cfg.x == 2 and not (folder / "checkpoint").exists():
        (folder / "checkpoint").touch()
        os._exit(1)
    logging.getLogger().info(f"x={cfg.x} with {os.environ['OMP_NUM_THREADS']} on {socket.gethostname()}")
    return 1 / cfg.x

main()
"""

SUBMITIT = """
import submitit

class Counter(submitit.helpers.Checkpointable):
    runs = 0
    def __call__(self):
        self.runs += 1
        if self.runs < 3:
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(1000)
        return self.runs

def work(n):
    print("hello from", n)
    return 6 // n, submitit.JobEnvironment().array_task_id, os.environ.get("SLURM_JOB_PARTITION")

assert submitit.AutoExecutor("logs").cluster in ("local", "slurm")
executor = submitit.AutoExecutor("logs/%j", cluster="monarch")
executor.update_parameters(timeout_min=60, mem_gb=1, slurm_partition="urgent", slurm_array_parallelism=2)
*jobs, failing = executor.map_array(work, [1, 2, 3, 0])
print(json.dumps([job.result() for job in jobs]))
assert "hello from 2" in jobs[1].stdout()
assert "ZeroDivisionError" in str(failing.exception())
assert executor.submit(Counter()).result() == 3
assert "SIGKILL" in str(executor.submit(lambda: os.kill(os.getpid(), 9)).exception())
endless = executor.submit(lambda: (note("endless", "runs"), time.sleep(1000)))
wait_for("endless")
endless.cancel()
endless.wait()
executor.update_parameters(tasks_per_node=2)
assert executor.submit(lambda: submitit.JobEnvironment().global_rank).results() == [0, 1]
print([job.state for job in (jobs[0], failing, endless)])
"""


def test_joblib_keeps_its_order_its_limit_and_its_exceptions(sh):
    assert sh.run(sys.executable, script(sh, JOBLIB), MONARCH_CPUS=2).stdout.split() == ["8", "raised"]


def test_each_run_of_hydra_has_its_folder_its_resources_and_its_retries(sh):
    words = sys.executable, script(sh, HYDRA), "--multirun", "hydra/launcher=monarch", "hydra.sweep.dir=runs"
    sh.run(*words, "+x=1,2", "hydra.launcher.cpus=${oc.select:x,1}", "hydra.launcher.retries=1")
    for number in (1, 2):
        assert f"x={number} with {number}" in (sh.folder / f"runs/{number - 1}/script.log").read_text()
        assert (sh.folder / f"runs/{number - 1}/.hydra/config.yaml").read_text() == f"x: {number}\n"
    said = sh.run(*words, "+x=0,3", status=1).stderr
    assert "Error executing job with overrides: ['+x=0']" in said
    assert "return 1 / cfg.x" in said
    assert "x=3" in (sh.folder / "runs/1/script.log").read_text()


def test_a_job_of_submitit_has_its_logs_its_states_and_its_checkpoints(sh):
    results, states = sh.run(sys.executable, script(sh, SUBMITIT)).stdout.splitlines()
    assert json.loads(results) == [[6, "0", None], [3, "1", None], [2, "2", None]]
    assert states == "['COMPLETED', 'FAILED', 'CANCELLED']"


@pytest.mark.slurm
def test_submitit_shares_a_job_and_hydra_takes_the_whole_allocation(lab):
    user = lab.up(2)
    results = user.run("python", script(user, SUBMITIT + 'os.system("squeue -h -t all -o %i >jobs")')).stdout
    assert json.loads(results.splitlines()[0])[0] == [6, "0", "urgent"]
    assert len(notes(user.folder / "jobs")) <= 3  # For eight of submitit's, with two sets of parameters.
    words = "--multirun", "hydra/launcher=monarch", "hydra.sweep.dir=runs", "+x=range(3,11)"
    user.run("salloc", "-N2", "python", script(user, HYDRA), *words)
    assert {path.read_text().split()[-1] for path in user.folder.glob("runs/*/script.log")} == {"node1", "node2"}
    lab.assert_clean()
