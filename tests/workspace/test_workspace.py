"""Code sync, to workers with targets of their own or a shared one."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import TRUST, Probe, ask
from shell import eventually

from monarch_hpc.actor import ActorError, attach_to_workers, this_host
from monarch_hpc.errors import UsageError
from monarch_hpc.tools.config.environment import CondaEnvironment
from monarch_hpc.tools.config.workspace import Workspace
from monarch_hpc.workspace import manifest, patching
from monarch_hpc.workspace.mirror import Mirror
from monarch_hpc.workspace.relocation import Relocation


def put(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if isinstance(content, Path) else path.write_text(textwrap.dedent(content))
    return root


def content(root):
    """Return all under a folder but the sync's own records."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = set(folders) - {".monarch-sync", "__pycache__"}
        for path in (Path(folder, name) for name in folders + files):
            mode = path.lstat().st_mode
            value = path.readlink() if stat.S_ISLNK(mode) else None if stat.S_ISDIR(mode) else (mode, path.read_bytes())
            found[str(path.relative_to(root))] = value
    return found


def hosts_with(workers, *environments):
    return attach_to_workers(workers=[workers.start(**env) for env in environments], ca=TRUST)


def targets(workers, *folders):
    return hosts_with(workers, *({"WORKSPACE_DIR": str(folder)} for folder in folders))


def test_a_workspace_names_its_folders_and_merges_them(tmp_path):
    one, two = put(tmp_path / "one", {"a/x": "1", "same": "one"}), put(tmp_path / "two", {"same": "two"})
    assert Workspace([one, f"{two}/"]).dirs == {one: "one", two: "two"}
    assert (Workspace.null().dirs, Workspace.null().env, Workspace().env) == ({}, None, CondaEnvironment())
    Workspace({one: "", two: "."}).merge(tmp_path / "out")
    assert {path.name: path.is_dir() or path.read_text() for path in (tmp_path / "out").rglob("*")} == {
        "a": True,
        "x": "1",
        "same": "two",
    }
    for remote in ("..", "/etc", "a/../../b", ".monarch-sync", "a\0"):
        with pytest.raises(UsageError, match="must be a path inside"):
            Workspace({one: remote})
    with pytest.raises(TypeError, match="list or dict"):
        Workspace(str(one))
    with pytest.raises(UsageError, match="is no folder"):
        Workspace([tmp_path / "missing"]).merge(tmp_path / "out")


def test_a_sync_mirrors_changes_and_deletes_only_its_own_files(workers, tmp_path):
    odd = os.fsdecode(b"line\nbreak \xff")
    source = put(
        tmp_path / "src", {"keep": "1", "edit": "old", "gone/deep/x.py": "", "flip": "", odd: "", "to": Path("keep")}
    )
    (source / "big").write_bytes(os.urandom(manifest.BATCH_BYTES + 5))
    (source / "empty").mkdir()
    (source / "keep").chmod(0o750)
    own, shared = put(tmp_path / "own", {"src/theirs": "user's"}), tmp_path / "shared"
    theirs, hosts = content(own / "src"), targets(workers, own, shared, shared)
    hosts.sync_workspace(Workspace([source])).get(60)
    assert content(shared / "src") == content(source)
    kept = (shared / "src/keep").stat().st_ino

    before = (source / "edit").stat()
    (source / "edit").write_text("new")
    os.utime(source / "edit", ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.rmtree(source / "gone")
    (source / "flip").unlink()
    put(source, {"flip/now": "a folder"})
    put(shared, {"src/gone/deep/__pycache__/x.cpython-311.pyc": "", f"src/{odd}": "changed on the node"})
    other = put(tmp_path / "other", {"file": ""})
    for workspace in (Workspace([source]), Workspace([other])):
        hosts.sync_workspace(workspace).get(60)
    assert content(shared / "src") == content(source)
    assert content(own / "src") == content(source) | theirs
    assert (shared / "src/keep").stat().st_ino == kept
    assert content(own / "other") == content(other)
    with pytest.raises(RuntimeError, match="original handle"):
        hosts.slice(hosts=0).sync_workspace(Workspace([source]))


def test_a_target_that_is_the_source_or_lies_in_it_is_left_alone(workers, tmp_path):
    source = put(tmp_path / "src", {"a.py": "1"})
    before, hosts = (source / "a.py").stat(), targets(workers, source, source / "copy")
    for _ in range(3):
        hosts.sync_workspace(Workspace({source: ""})).get(60)
    assert (source / "a.py").stat().st_ctime_ns == before.st_ctime_ns
    assert sorted(os.listdir(source)) == ["a.py", "copy"]
    assert list(content(source / "copy")) == ["a.py"]


NAMES = st.lists(st.sampled_from(["a", "b", "m.py"]), min_size=1, max_size=3).map("/".join)
TREES = st.dictionaries(NAMES, st.sampled_from(["text", "other", "outside", "outside/a", "outside/m.py"]), max_size=5)


def plant(root, tree, outside):
    for name, kind in tree.items():
        parts = Path(name).parts
        way = [root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
        if not any(step.is_symlink() or step.is_file() for step in way):
            shutil.rmtree(way[-1], ignore_errors=True)
            put(root, {name: outside.parent / kind if kind.startswith("outside") else kind})


@settings(max_examples=150)
@given(st.lists(st.tuples(TREES, TREES, st.lists(NAMES, max_size=2)), min_size=1, max_size=3))
def test_no_names_or_links_lead_a_sync_out_of_its_target(rounds):
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "target")
        outside = put(Path(folder, "outside"), {"a/a": "1", "a/b": "2", "b": "3", "m.py": "4", "a/m.py": "5"})
        untouched = content(outside)
        for number, (tree, intruders, swapped) in enumerate(rounds):
            (source := Path(folder, str(number))).mkdir()
            plant(source, tree, outside)
            for path in (target / name for name in swapped):
                if path.resolve() == path and path.is_dir():
                    shutil.rmtree(path)
                    path.symlink_to(outside)
            plant(target, intruders, outside)
            try:
                Workspace({source: ""}).merge(target, keep_ledger=True)
            except UsageError as error:
                assert "Move the folder away" in str(error)
            else:
                assert content(source).items() <= content(target).items()
            assert content(outside) == untouched


@pytest.mark.parametrize("path", ["../out", "/out", "a/../../out", "", ".monarch-sync/ledger"])
def test_a_mirror_refuses_a_path_outside_it(tmp_path, path):
    with Mirror(str(tmp_path / "target")) as mirror, pytest.raises(UsageError, match="does not lie inside"):
        assert mirror.claim("id")
        mirror.plan({path: (stat.S_IFLNK, "x", "")}, [""])
    assert content(tmp_path) == {"target": None}


def test_a_killed_sync_leaves_whole_files_and_the_next_finishes(user, tmp_path):
    source, target = put(tmp_path / "src", {"a": "first", "big": "old"}), tmp_path / "target"
    script = user.script("""
        from monarch_hpc.actor import this_host
        from monarch_hpc.tools.config.workspace import Workspace
        this_host().sync_workspace(Workspace({"src": ""})).get()
    """)
    user.run("python", script, WORKSPACE_DIR=target)
    with open(source / "big", "wb") as file:
        file.truncate(20 << 30)
    run = user.start("python", script, WORKSPACE_DIR=target)
    eventually(lambda: any(draft.stat().st_size for draft in target.glob(".monarch-sync/*/draft")))
    with pytest.raises(UsageError, match="Another sync is writing"):
        Workspace.null().merge(target)
    run.process.kill()
    assert (target / "big").read_text() == "old"
    put(source, {"big": "new"})
    eventually(lambda: not user.run("python", script, status=None, WORKSPACE_DIR=target).returncode)
    assert content(target) == content(source)
    assert sorted(os.listdir(target / ".monarch-sync")) == ["ledger", "lock"]


MODEL = """
    from monarch_hpc.actor import Actor, endpoint
    from app.rules import rule

    class Model(Actor):
        calls = 0
        @endpoint
        def predict(self):
            self.calls += 1
            return {version}, rule(), self.calls
"""


def test_auto_reload_changes_live_actors_and_keeps_their_state(workers, tmp_path):
    rules = "LOADS = globals().get('LOADS', 0) + 1\ndef rule(): return {}, LOADS"
    source = put(
        tmp_path / "project",
        {"app/__init__.py": "", "app/model.py": MODEL.format(version=1), "app/rules.py": rules.format(1)},
    )
    hosts, workspace = hosts_with(workers, {}, {}), Workspace([source])
    early = hosts.spawn_procs().spawn("probe", Probe)

    def start():
        from app.model import Model

        assert sys.modules["app"].__file__.startswith(os.environ["WORKSPACE_DIR"])
        model = this_host().spawn_procs().spawn("model", Model)
        model.predict.call_one().get()
        return model

    def predictions():
        return [model.predict.call_one().get(60) for model in models]

    hosts.sync_workspace(workspace).get(60)
    models = early.run.call(start).get(60).values()
    put(source, {"app/model.py": MODEL.format(version=2)})
    hosts.sync_workspace(workspace).get(60)
    assert predictions() == [(1, (1, 1), 2)] * 2
    hosts.sync_workspace(workspace, auto_reload=True).get(60)
    assert predictions() == [(2, (1, 1), 3)] * 2
    put(source, {"app/model.py": "def broken(", "app/rules.py": rules.format(3)})
    with pytest.raises(ActorError, match="SyntaxError"):
        hosts.sync_workspace(workspace, auto_reload=True).get(60)
    assert predictions() == [(2, (1, 1), 4)] * 2
    put(source, {"app/model.py": MODEL.format(version=3)})
    hosts.sync_workspace(workspace, auto_reload=True).get(60)
    assert predictions() == [(3, (3, 2), 5)] * 2


def test_an_actor_can_sync_a_host_mesh(workers, tmp_path):
    source, target = put(tmp_path / "src", {"a.txt": "1"}), tmp_path / "target"
    address = workers.start(WORKSPACE_DIR=str(target))

    def sync():
        this_host().sync_workspace(Workspace([source])).get(60)

    ask(attach_to_workers(workers=[address], ca=TRUST).spawn_procs(), sync)
    assert content(target / "src") == content(source)


def test_later_procs_import_from_a_folder_that_only_the_sync_has_made(workers, tmp_path):
    target = str(tmp_path / "target")
    hosts = hosts_with(workers, {"WORKSPACE_DIR": target, "PYTHONPATH": target})
    hosts.spawn_procs().get(60)
    hosts.sync_workspace(Workspace({put(tmp_path / "src", {"late.py": "VALUE = 3"}): ""})).get(60)
    assert hosts.spawn_procs().spawn("probe", Probe).run.call_one(lambda: __import__("late").VALUE).get(60) == 3


def test_a_file_that_changes_during_a_sync_is_sent_again(tmp_path):
    source, target = put(tmp_path / "src", {"a": "one"}), tmp_path / "target"
    files = manifest.scan([manifest.Part(str(source), "")])
    put(source, {"a": "two"})
    with Mirror(str(target)) as mirror:
        mirror.claim("id")
        mirror.write(*manifest.batches(files, mirror.plan(files.entries, [""])))
    Workspace({put(source, {"a": "one"}): ""}).merge(target)
    assert content(target) == content(source)


def test_procs_that_import_straight_from_the_source_reload_too(user):
    user.write("lib.py", "def version(): return 1")
    script = user.script("""
        from monarch_hpc.actor import this_host
        from monarch_hpc.tools.config.workspace import Workspace
        procs = this_host().spawn_procs({"gpus": 2})
        run = procs.spawn("probe", Probe).run
        for version in (2, 3, 4):
            print(*run.call(lambda: __import__("lib").version()).get().values())
            Path("lib.py").write_text(f"def version(): return {version}")
            procs.sync_workspace(Workspace({".": ""}), auto_reload=True).get()
    """)
    assert user.run("python", script, WORKSPACE_DIR=user.folder).stdout == "1 1\n2 2\n3 3\n"


OLD = """
    import dataclasses, enum, functools
    def twice(function):
        @functools.wraps(function)
        def wrapper(*args):
            return 2 * function(*args)
        return wrapper
    class Colour(enum.Enum):
        RED = 1
    @functools.cache
    def cached(): return 1
    @dataclasses.dataclass
    class Base:
        size: int = 1
        def name(self): return "base 1"
        def dropped(self): pass
    class Child(Base):
        def name(self): return "child 1"
        @twice
        def wrapped(self): return super().name() + "1"
        @property
        def value(self): return 1
        @classmethod
        def make(cls): return 1
"""


def test_reloading_reaches_what_others_hold():
    module = sys.modules["reloaded"] = types.ModuleType("reloaded")
    exec(textwrap.dedent(OLD), vars(module))
    child, cached, kind = module.Child(), module.cached, module.Child
    assert cached() == 1
    new = textwrap.dedent(OLD).replace("1", "2").replace("dropped", "added").replace('"child 2"', "super().name()")
    new += "class Late(Child):\n    def name(self): return super().name() + '!'\nONE = Child()\n"
    patching.run_again(module, compile(new, "reloaded.py", "exec"))
    with pytest.raises(ZeroDivisionError):
        patching.run_again(module, compile("Child = None\n1 / 0", "reloaded.py", "exec"))
    del sys.modules["reloaded"]
    assert (child.name(), child.wrapped(), child.value, child.make(), cached()) == ("base 2", "base 22" * 2, 2, 2, 2)
    assert (child.size, kind().size, hasattr(child, "dropped"), child.added()) == (1, 2, False, None)
    assert module.Child is kind is type(module.ONE)
    assert isinstance(module.Late(), kind)
    assert (module.Late().name(), module.Colour.RED.value) == ("base 2!", 2)


def test_create_gives_a_server_the_workspace_as_it_is_now(user):
    user.write("code/lib.py", "VERSION = 1")
    assert "is no folder" in user.refused("create", "-s", "local", "--workspace", "nothing")
    handle = user.monarch("create", "-s", "local", "--mesh", "m:2", "--workspace", "code")
    user.write("code/lib.py", "VERSION = 2")
    script = user.script("""
        from monarch_hpc.tools.config.workspace import Workspace
        hosts = job.connect().m
        for _ in range(2):
            print(*ask(hosts, lambda: __import__("lib").VERSION))
            hosts.sync_workspace(Workspace({"code": ""})).get()
    """)
    assert user.monarch("run", "--server", handle, script) == "1 1\n2 2"


@given(st.binary(max_size=30), st.integers(0, 300), st.sampled_from(["/n", "/a/much/longer/one"]))
def test_relocation_moves_no_byte_of_a_binary(around, padding, new):
    data = around + b"\0/old/env/lib" + bytes(padding) + b"\0" + around
    moved = Relocation({"/old/env": new}).of_content(data)
    assert len(moved) == len(data)
    assert moved.startswith(around + b"\0") and moved.endswith(b"\0" + around)
    assert f"{new}/lib\0".encode() in moved or padding < 247
    assert Relocation({"/old/env": new}).of_content(b"/old/env2 /old/env/x") == f"/old/env2 {new}/x".encode()


def test_a_conda_environment_runs_where_it_was_synced_to(workers, tmp_path):
    micromamba = shutil.which("micromamba")
    if not micromamba:
        (pytest.fail if os.environ.get("MONARCH_TEST_NEED_CONDA") else pytest.skip)("this test needs micromamba")
    here, there, target = tmp_path / "env", tmp_path / "a-longer-prefix", tmp_path / "workspace"
    create = [micromamba, "create", "-qy", "-p", here, "--override-channels", "-c", "conda-forge", "python=3.11", "pip"]
    subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    setup = """
        from setuptools import setup
        setup(name="tool", py_modules=["tool"], entry_points={"console_scripts": ["tool=tool:main"]})
    """
    tool = put(
        tmp_path / "tool",
        {
            "setup.py": setup,
            "pyproject.toml": "",
            "tool.py": "import ssl\ndef main(): print(__file__, ssl.get_default_verify_paths().openssl_cafile)",
        },
    )
    subprocess.run([here / "bin/pip", "install", "-q", "--no-index", "--no-build-isolation", "-e", tool], check=True)
    workspace = Workspace(env=CondaEnvironment(here))
    with pytest.raises(UsageError, match="CONDA_PREFIX is not set"):
        hosts_with(workers, {"CONDA_PREFIX": ""}).sync_workspace(workspace, conda=True).get(200)
    hosts = hosts_with(workers, {"CONDA_PREFIX": str(there), "WORKSPACE_DIR": str(target)})
    hosts.sync_workspace(workspace, conda=True).get(200)
    (here / "bin/pydoc").unlink()
    hosts.sync_workspace(workspace, conda=True).get(200)
    shutil.rmtree(here)
    shutil.rmtree(tool)
    said = subprocess.run([there / "bin/tool"], capture_output=True, text=True, check=True).stdout
    assert said == f"{target}/__editable__.tool/tool.py {there}/ssl/cert.pem\n"
    assert not os.path.lexists(there / "bin/pydoc")
    shutil.rmtree(there)
