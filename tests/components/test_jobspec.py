"""A job's views lose nothing, hold no secrets, and are still read as earlier versions wrote them."""

import json
import random
import shlex
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
from torchx.specs import AppDef, Resource, Role

from monarch_hpc.components.jobspec import BatchScript, JobSpec, argv_parser
from monarch_hpc.components.meshes import MeshRequest
from monarch_hpc.launch.store import ServerRecord

pytestmark = pytest.mark.quick

WORDS = ["plain", "two words", "--flag", "--", "a=b,c", "it's $HOME", "naïve", "line\nbreak"]
TYPES = ["__UNSET__", "cpu.small", "gpu.large", "cpu=4+gpu=2+mem=8G", "gres=gpu:a100:2"]
NODE_OPTIONS = {"interface": "ib0", "ports": "100-200", "notice": "00:01:30", "log_dir": "/a b", "sbatch": "--requeue"}
SECRET = "hunter2"


def some_job(seed):
    rng = random.Random(seed)
    meshes = [MeshRequest(f"m{index}", rng.randint(1, 99), rng.choice(TYPES)) for index in range(rng.randint(1, 4))]
    script = BatchScript(["/train.py", *rng.sample(WORDS, 3)], rng.choice(["", *WORDS[2:]]), rng.sample(WORDS[4:], 2))
    return JobSpec(
        name=rng.choice(WORDS[:3]),
        meshes=meshes,
        options=dict(rng.sample(sorted(NODE_OPTIONS.items()), rng.randint(0, 5))),
        env={mesh.name: {"TOKEN": SECRET, "WORD": rng.choice(WORDS)} for mesh in meshes},
        port=rng.choice([0, 26600]),
        image=rng.choice(["", *WORDS[4:]]),
        script=rng.choice([None, script._replace(snapshot=f"/{script.snapshot}")]),
        leased=rng.random() < 0.5,
    )


def read(words, environ):
    return JobSpec.from_argv(argv_parser().parse_args(words), environ)


@pytest.mark.parametrize("seed", range(20))
def test_an_appdef_gives_its_job_back(seed):
    spec = replace(some_job(seed), scheduler="slurm", python="/opt/python")
    assert JobSpec.from_appdef(spec.to_appdef(), "slurm", spec.options) == spec


@pytest.mark.parametrize("seed", range(20))
def test_the_nodes_command_gives_its_job_back(seed):
    spec = replace(some_job(seed), handle="local_cwd:///m1" * (seed % 2))
    flags, environ = spec.to_argv()[3:], spec.variables()
    assert read([*flags, *(spec.script_verb() if spec.script else ["serve"])], environ) == spec
    assert not environ  # Procs must not inherit the variables of other meshes.
    assert replace(ServerRecord.of(read([*flags, "begin"], {})), created=0) == replace(ServerRecord.of(spec), created=0)


def test_variables_and_setup_lines_reach_neither_a_command_line_nor_the_record():
    spec = replace(some_job(0), options={"setup": f"export KEY={SECRET}"}, script=BatchScript(["/train.py"]))
    roles = [role.args for role in spec.to_appdef().roles]
    assert SECRET not in json.dumps([spec.to_argv(), spec.script_verb(), roles, asdict(ServerRecord.of(spec))])


def test_what_version_0_1_0_wrote_is_read():
    meshes, script = [MeshRequest("m", 2)], BatchScript(["/copy/train.py", "-x"], "", ["/copy"])
    role = Role("m", "", entrypoint="python", num_replicas=2, resource=Resource(-1, -1, -1), port_map={"mesh": 5})
    role.args = ["-m", "monarch_hpc.launch", "--meshes=m:2", "--port=5", "serve", "--replica=${app_id}/m/${replica_id}"]
    controller = '{"script": ["/copy/train.py", "-x"], "script_path": ["/copy"]}'
    spec = JobSpec.from_appdef(AppDef("old", [role], {"monarch/controller": controller}), "slurm", {})
    assert (spec.name, spec.meshes, spec.port, spec.script) == ("old", meshes, 5, script)

    spec = read(shlex.split("--name=old --meshes=m:2 --port=5 --batch script --path=/copy -- /copy/train.py -x"), {})
    assert (spec.name, spec.meshes, spec.port, spec.script) == ("old", meshes, 5, script)


def test_a_daemon_and_the_list_of_servers_load_nothing_heavy():
    code = """
import sys
from monarch_hpc.cli import main
from monarch_hpc.launch.client import attachments
from monarch_hpc.launch.node import agent, verbs
print(*{"torch", "torchx", "submitit", "mpi4py", "monarch_hpc.actor"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
