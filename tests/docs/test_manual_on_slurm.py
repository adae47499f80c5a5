import re
import shutil

import manual
import pytest
from shell import REPO

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("page", manual.ON_SLURM)
def test_the_code_of_a_page_runs(lab, page):
    user = lab.up(4, conf="PartitionName=gpu Nodes=ALL PriorityTier=1")
    for path in (manual.__file__, REPO / "docs" / page):
        shutil.copy(path, user.folder)
    user.write("src/model.py", "")
    user.monarch("create", "-s", "slurm", "--mesh", "trainers:1", "--name", "lab")
    assert "the page has run" in user.monarch("run", "--server", "lab", "manual.py", page)


def test_the_sbatch_scripts_for_torchrun_give_the_same_ranks(lab):
    user = lab.up(3)
    before, after = re.findall(r"(?ms)^```bash\n(.*?)^```", (REPO / "docs/torchrun.md").read_text())
    user.write("train.py", "import os, sys; print('rank', os.environ['RANK'], os.environ['WORLD_SIZE'], *sys.argv[1:])")
    for number, text in enumerate([before.replace("srun torchrun", "srun monarch torchrun"), after]):
        user.run("sbatch", "--wait", f"--output={number}.out", user.write("job.sbatch", text))
        lines = re.findall(r"(?m)^rank .*", (user.folder / f"{number}.out").read_text())
        assert sorted(lines) == [f"rank {rank} 8 --lr 0.1" for rank in range(8)]
