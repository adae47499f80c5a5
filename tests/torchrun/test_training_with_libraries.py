"""Each kind of training script, unchanged, in each place and through the loss of a rank and of a node."""

import pytest
from torchrun_training import TWO_BY_TWO, assert_trained, in_sbatch, lay_out, outlive_rank_and_node

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.parametrize("script", ["ddp.py", "fsdp.py", "lightning_trainer.py", "hf_trainer.py"]),
]

OLD_FLAGS = "--rdzv_id $RANDOM --rdzv_backend c10d --rdzv_endpoint $(scontrol show hostnames | head -1):29500"


def test_it_resumes_here(user, script):
    lay_out(user, script, {6: "kill"})
    done = user.run("monarch", "torchrun", "--nproc-per-node", 4, "--max-restarts", 1, script)
    assert_trained(done.stdout, script, 0, 4)


@pytest.mark.slurm
def test_it_outlives_a_rank_and_a_node_on_new_nodes(lab, script):
    outlive_rank_and_node(lab, lab.up(3), script)


@pytest.mark.slurm
def test_it_resumes_with_batch_inside_sbatch_and_under_srun(lab, script):
    user, flags = lab.up(2), [*TWO_BY_TWO, "--max-restarts", "1"]
    lay_out(user, script, {6: "kill"})
    assert_trained(user.monarch("torchrun", "-s", "slurm", "--batch", "--wait", *flags, script), script, 0, 4)
    for line in ("monarch torchrun", f"srun monarch torchrun {OLD_FLAGS}"):
        lay_out(user, script, {6: "kill"})
        assert_trained(in_sbatch(user, f"{line} {' '.join(flags)} {script}"), script, 0, 4)
