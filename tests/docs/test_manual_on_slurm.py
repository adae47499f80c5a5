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
