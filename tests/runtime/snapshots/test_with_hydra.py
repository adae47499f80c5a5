"""Hydra composes a batch job's settings from the files as they were submitted."""

import sys

import pytest

pytestmark = pytest.mark.libraries

TRAIN = """
import hydra
from monarch_hpc import job
from monarch_hpc.actor import Actor, endpoint

class Runner(Actor):
    @endpoint
    def build(self, cfg):
        return hydra.utils.instantiate(cfg.model)

@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    print("built", cfg.lr, job.connect().m.spawn_procs().spawn("runner", Runner).build.call_one(cfg).get())

main()
"""


def test_hydra_composes_what_was_submitted(sh, tmp_path):
    sh.write("train.py", TRAIN)
    sh.write("nets.py", "def net(width): return width")
    (tmp_path / "conf/model").mkdir(parents=True)
    sh.write("conf/config.yaml", "defaults: [{model: small}, _self_]\nlr: 0.1")
    for name, width in (("small", 1), ("wide", 8)):
        sh.write(f"conf/model/{name}.yaml", f"{{_target_: nets.net, width: {width}}}")
    sh.keep_only(tmp_path / ".tools", "env", "bash", "rm")
    edits = "setup=echo 'lr: 9' >conf/config.yaml; rm -rf conf/model nets.py"  # These run after the submission.
    command = ["run", "--batch", "--wait", "--mesh", "m:1", "-cfg", edits, "train.py", "-m", "model=glob(*)"]
    output = sh.run(sys.executable, "-m", "monarch_hpc", *command, "hydra.job.chdir=true").stdout
    assert [line for line in output.splitlines() if line.startswith("built")] == ["built 0.1 1", "built 0.1 8"]
    assert len(list(tmp_path.glob("multirun/*/*/*/.hydra/config.yaml"))) == 2
