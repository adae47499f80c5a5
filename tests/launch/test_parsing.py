"""What users type, and what SLURM prints."""

import dataclasses
import math

import pytest
from torchx.specs import AppDef, AppState, Role

from monarch_hpc.components import host_mesh, options
from monarch_hpc.components.flags import parse_flags
from monarch_hpc.components.meshes import Needs, needs_of, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm
from monarch_hpc.tools.mesh_spec import (
    MeshSpec,
    ServerSpec,
    mesh_spec_from_metadata,
    mesh_spec_from_str,
    tag_as_metadata,
)

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (5400, ["90", "90:00", "1:30:00", "0-1:30", "0-01:30:00", "90m", "1h30m", " 1H 30M ", "1.5h", "90 min"]),
        (2 * 86400 + 12 * 3600, ["2-12", "60:00:00", "2d12h"]),
        (math.inf, ["UNLIMITED", "infinite"]),
    ],
)
def test_times_read_as_people_and_slurm_write_them(seconds, spellings):
    assert {options.parse_time(text) for text in spellings} == {seconds}


def test_cfg_values_keep_their_commas():
    texts = ["Partition = a, b,TIME=2h;gpus-per-node=a100:4,", "setup=export A=1,B=2; cd x,mem=1.5 GiB"]
    flags = ["--mail-type=BEGIN,END", "-p gpu --nice 5", "--comment=it's mine", "--mem="]
    cfg = options.clean(options.parse_cfg(texts, flags))
    assert parse_flags(cfg.pop("sbatch")) == {
        "mail-type": "BEGIN,END",
        "partition": "gpu",
        "nice": "5",
        "comment": "it's mine",
        "mem": "",
    }
    assert cfg == {
        "partition": "a,b",
        "time": "02:00:00",
        "gpus_per_node": "a100:4",
        "setup": "export A=1,B=2; cd x",
        "mem": "1536M",
    }


def test_torchxconfig_gives_defaults_however_it_was_saved(tmp_path, monkeypatch):
    path = tmp_path / "config"
    monkeypatch.setenv("TORCHXCONFIG", str(path))
    text = '[slurm]\nnomem=False\n[Monarch_Slurm]\nPartition : "gpu"  # ours\n'
    text += "time=30\nqos=None\naccount=a\nsbatch=--nice=1\n"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert options.resolve({"time": 5, "account": "", "sbatch": "--hold"}) == {
        "partition": "gpu",
        "time": "00:05:00",
        "sbatch": "--nice=1 --hold",
    }
    for text, cause in [
        ("[monarch_slurm]\npartiton=gpu", "Did you mean 'partition'"),
        ("[monarch_slurm]\nqos=high\n  time=30", "runs into time"),
        ("[monarch]\ntime=30", r"no section \[monarch_slurm\]"),
    ]:
        path.write_text(text)
        with pytest.raises(UsageError, match=f"config.*{cause}"):
            options.resolve({})


def test_host_types():
    assert needs_of("GPU.small") == Needs(8, 1, 32768)
    assert needs_of(parse_meshes(" a : 2 : CPUs=4 + mem=8gb ")[0].host_type) == Needs(cpu=4, mem=8192)


def test_squeue_of_other_versions_reads_the_same():
    jobs = slurm.parse_queue(
        "CLUSTER: big\n"
        "7|N/A|RUNNING|None|gpu[01-02]|0|1700000000|NONE|N/A|0|(null)|a|b\n"
        "9|8|RUNNING|None|cpu7|1|2024-01-01T00:00:00|Unknown|None|0|monarch:a:1|x\n"
        "8   |8 |RUNNING   |None|gpu03|1|2024-01-01T00:00:00|Unknown|2024-01-01T01:00:00|0|monarch:a:1|x\n"
        "10|0|EXPEDITING|Resources||0|N/A|N/A|N/A|0||y\n"
        "11|N/A|OUT_OF_MEMORY|OutOfMemory|gpu04|0|1|2|N/A|9||y\n"
        "12|N/A|FAILED|NonZeroExitCode|gpu04|0|1|2|N/A|3:0||y\n"
        "13|N/A|FAILED|NonZeroExitCode|gpu04|0|1|2|N/A|768||y\n"
        "14|N/A|FAILED|RaisedSignal|gpu04|0|1|2|N/A|0:11||y\n"
    )
    assert list(jobs) == ["7", "8", "10", "11", "12", "13", "14"]
    assert [jobs[job_id].exit_code for job_id in ("12", "13", "14")] == [3, 3, 139]
    assert (jobs["7"].name, jobs["7"].time_left(), jobs["7"].ending(0)) == ("a|b", None, None)
    assert (jobs["8"].nodes, jobs["8"].ending(1)) == ("gpu03,cpu7", "preempted")
    assert jobs["10"].outcome is None
    assert (jobs["11"].outcome, jobs["11"].exit_code) == ("FAILED", 137)


def test_the_component_has_one_role_per_mesh():
    app = host_mesh(image="box", meshes=["trainer:4:gpu.medium", "judge:1"], env={"A": "1"}, port=1234)
    assert [(role.name, role.num_replicas, role.resource.gpu) for role in app.roles] == [
        ("trainer", 4, 2),
        ("judge", 1, -1),
    ]
    assert (app.roles[0].port_map, app.roles[0].env) == ({"mesh": 1234}, {"A": "1"})
    assert mesh_spec_from_metadata(app, "trainer") == MeshSpec("trainer", 4, "gpu.medium", 2, port=1234, image="box")
    assert mesh_spec_from_metadata(app, "other") is None


def test_mesh_and_server_specs():
    mesh = mesh_spec_from_str("trainer:2:gpu.small")
    fields = "name num_hosts host_type gpus transport port hostnames state image"
    assert list(dataclasses.asdict(mesh)) == fields.split()
    app = AppDef("app", [Role("trainer", "box", num_replicas=2)])
    tag_as_metadata(mesh, app)
    prefix = "monarch/meshes/trainer"
    assert app.metadata == {f"{prefix}/host_type": "gpu.small", f"{prefix}/gpus": "1", f"{prefix}/transport": "tcp"}

    mesh.hostnames = ["127.0.0.1", "::1"]
    assert mesh.server_addrs(port=7) == ["tcp!127.0.0.1:7", "tcp![::1]:7"]
    with pytest.raises(ValueError, match="metatls"):
        mesh.server_addrs("metatls")
    server = ServerSpec("12", AppState.PENDING, [mesh], "slurm")
    assert server.to_json() == {
        "name": "12",
        "server_handle": "slurm:///12",
        "state": "PENDING",
        "meshes": {"trainer": {"host_type": "gpu.small", "hosts": 2, "gpus": 1, "hostnames": mesh.hostnames}},
    }
    with pytest.raises(RuntimeError, match="PENDING"):
        server.host0("trainer")
    with pytest.raises(ValueError, match="trainer"):
        server.get_mesh_spec("other")
    assert dataclasses.replace(server, state=AppState.RUNNING).host0("trainer") == "127.0.0.1"
