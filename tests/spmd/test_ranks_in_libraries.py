"""Libraries find the mesh's ranks, and not those of a controller that `srun` has started."""

import json
import sys

import pytest

pytestmark = pytest.mark.libraries

TASK = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 5, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 3}
TASK |= {"OMPI_COMM_WORLD_SIZE": 5, "OMPI_COMM_WORLD_RANK": 4, "SUBMITIT_EXECUTOR": "slurm"}


def test_procs_work_alone_until_they_are_set_up(sh):
    script = sh.script("""
        import signal, torch
        from monarch_hpc.actor import this_host
        from monarch_hpc.spmd import setup_torch_elastic_env

        def lightning(devices):
            import lightning as L

            class Model(L.LightningModule):
                def predict_step(self, batch):
                    torch.distributed.is_initialized() and torch.distributed.all_reduce(batch)
                    would_requeue = "lightning" in repr(signal.getsignal(signal.SIGUSR1))
                    return [self.global_rank, batch.item(), would_requeue]

            model = Model()
            model.weight = torch.nn.Parameter(torch.ones(1))
            trainer = L.Trainer(accelerator="cpu", devices=devices, logger=False, enable_progress_bar=False)
            try:
                return trainer.predict(model, [torch.ones(1)])[0]
            except RuntimeError as error:
                return str(error).partition(" by ")[0]

        def accelerate():
            from accelerate import Accelerator

            accelerator = Accelerator(cpu=True)
            return accelerator.gather(torch.tensor([accelerator.process_index])).tolist()

        def submitit():
            from submitit import JobEnvironment

            return JobEnvironment().job_id, JobEnvironment().num_tasks, JobEnvironment().node

        alone, joined = (this_host().spawn_procs({"gpus": 2}) for _ in range(2))
        setup_torch_elastic_env(joined)
        alone, joined = (procs.spawn("probe", Probe) for procs in (alone, joined))
        calls = [(alone, one) for one in (lambda: lightning(1), lambda: lightning(2), accelerate, submitit)]
        calls += [(joined, lambda: lightning(2)), (joined, accelerate)]
        print(json.dumps([mesh.run.call(function).get().values()[1] for mesh, function in calls]))
    """)
    assert json.loads(sh.run(sys.executable, script, **TASK).stdout.splitlines()[-1]) == [
        [0, 1, False],
        "Lightning would start 2 ranks",
        [0],
        ["7", 1, 0],
        [1, 2, False],
        [0, 1],
    ]
