"""Seeded fuzzing of the launch layer's parsers."""

import contextlib
import json
import math
import shutil
import subprocess
from dataclasses import asdict

import pytest
import torchx.specs  # noqa: F401  So that no example pays for it.
from fuzzing import bounded, seeded, texts
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc import cli, job
from monarch_hpc.components import host_mesh, layers, loading, options
from monarch_hpc.components.meshes import format_meshes, needs_of, parse_meshes
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import slurm, store
from monarch_hpc.launch.slurm import sbatch
from monarch_hpc.launch.store import status

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts("m:1", "tcp://1.2.3.4:5", "FAILED"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["mesh", "url"]), inner),
    max_leaves=3,
)


@seeded
@given(
    texts("a", "b", ":", ":1", ",", "=", "+", "-", ":cpu=", "+gpu=", "+mem=", "G", ".", ":gpu.small", ":gres=", "gpu")
)
@bounded
def test_meshes(text):
    with contextlib.suppress(UsageError):
        meshes = parse_meshes(text)
        assert parse_meshes(format_meshes(meshes)) == meshes
        assert all(min(needs_of(mesh.host_type)[:3]) >= -1 for mesh in meshes)


@seeded
@given(texts(":", "-", ".", "h", "m", "s", "d", "min", "unlimited"))
@bounded
def test_times(text):
    with contextlib.suppress(UsageError):
        seconds = options.parse_time(text)
        assert seconds == math.inf or 0 <= seconds < 1e18


@seeded
@given(st.integers(0, 10**8))
def test_a_written_time_reads_back(seconds):
    assert options.parse_time(options.format_time(seconds)) == seconds


@seeded
@given(
    st.sampled_from([*options.KEYS, "gpus", "gpus_per_task", "ntasks", "ntasks_per_node", "exclusive", "comment"]),
    texts(",", ";", "=", "-", "--a", "-p", ":", "~", "G", "h", ",time=", "gpu", "gres/", "--gres="),
)
@bounded
def test_run_options(key, text):
    with contextlib.suppress(UsageError):
        cleaned = options.clean(options.parse_cfg([f"{key}={text}"]))
        has_no_flag = key == "sbatch" and text.strip().startswith((",", ";"))  # Flags add up, so none is no entry.
        assert key in cleaned or has_no_flag or not text.strip()
        assert options.clean(cleaned).keys() == cleaned.keys()
        layers.fit(layers.merge([cleaned]), parse_meshes("a:2"))


@seeded
@given(texts("meshes=", "env=", "port=", "a:1", "A=", ",", ";", ":"))
@bounded
def test_arguments_of_the_component(text):
    with contextlib.suppress(UsageError):
        assert host_mesh(**loading.parse_arguments(host_mesh, [text])).roles


@seeded
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1, max_size=4))
def test_quoted_words_stay_text_on_one_line(words):
    line = sbatch.join(words)
    assert "\n" not in line and "\r" not in line
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True).stdout
    assert printed.decode().split("\0")[:-1] == words


@seeded
@given(st.integers(0, 11), texts("|", "node[1-", "]", ",", "N/A", "0001-01-01T00:00:00"))
@bounded
def test_lines_of_squeue_and_their_host_lists(column, text):
    cells = ["8", "7", "RUNNING", "None", "node[1-2]", "0", "1", "2", "N/A", "0", "monarch:a:1", "name"]
    cells[column] = text
    jobs = slurm.parse_queue("|".join(cells) + "\n7|7|RUNNING|None|gpu[01-02]|0|1|2|N/A|0||whole")
    assert jobs["7"].name == "whole" and jobs["7"].nodes.startswith("gpu[01-02]")
    assert all(0 <= (one.time_left() or 0) < math.inf for one in jobs.values())


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A store on a machine with no SLURM."""
    monkeypatch.setenv("MONARCH_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return tmp_path / "store"


@seeded
@given(texts("local_cwd", "local", "://", ":///", "m", "+", "."))
@bounded
def test_a_handle_names_nothing_outside_the_store(home, text):
    with contextlib.suppress(UsageError):
        server = status.server_at(text)
        assert server is None or server.path.resolve().parent == store.site(store.LOCAL)


RECORDS = {
    "server": asdict(store.ServerRecord("name", "m:1", created=1.0)),
    "run-0/hosts": asdict(store.Hosts([store.HostRecord("m", "here", "tcp://127.0.0.1:1", "", 0)], "local")),
    "run-0/end": asdict(store.End("FAILED", "why", 3)),
    "killed": asdict(store.End("CANCELLED", "why")),
    "run-0/pid-0": {"pid": 0, "start_time": None},
}


@seeded
@given(st.sampled_from(list(RECORDS)), st.data())
@bounded
def test_a_damaged_record_crashes_no_command_and_hides_no_other(home, capfd, name, data):
    shutil.rmtree(home, ignore_errors=True)
    whole, damaged = (store.Server.at(store.LOCAL, server_id) for server_id in ("whole", "damaged"))
    for server in (whole, damaged):
        for record, content in RECORDS.items():
            if record == name or record not in ("killed", "run-0/end"):  # An end hides what comes after it.
                server.write(record, content)
    path = damaged.path / f"{name}.json"
    content = json.loads(path.read_text())
    part = data.draw(st.sampled_from([content, *content.get("hosts", [])]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(json_values)
    text = json.dumps(content).encode()
    path.write_bytes(data.draw(st.sampled_from([text] * 8 + [text[:-5], b"[" * 100_000, b"\xff\xfe\0", b"[]"])))

    capfd.readouterr()
    assert cli.main(["list", "--all"]) == 0
    listed = capfd.readouterr()
    assert whole.handle in listed.out
    assert damaged.handle in listed.out or str(path) in listed.err
    for command in ("info", "logs", "kill"):
        assert cli.main([command, damaged.handle]) in (0, 1)


@seeded
@given(st.sampled_from(["format", "kind", "spec", "handle", "meshes", "env"]), json_values)
@bounded
def test_saved_jobs(key, value):
    content = json.loads(job.ProcessJob({"a": 1}).dumps())
    (content if key in content else content["spec"])[key] = value
    with contextlib.suppress(UsageError):
        assert isinstance(job.job_loads(json.dumps(content)), job.ProcessJob)
