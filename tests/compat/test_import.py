"""`import monarch`."""

import shutil
import site
import subprocess
import sys
import venv

import pytest
from shell import REPO

import monarch_hpc


@pytest.mark.quick
def test_it_is_this_package_in_scripts_procs_and_their_children(sh):
    script = sh.script("""
        import pickle, subprocess
        import monarch.actor, monarch.job.spmd, monarch_hpc
        from monarch._src.actor import actor_mesh

        assert monarch is monarch_hpc and sys.modules["monarch.actor"] is sys.modules["monarch_hpc.actor"]
        assert monarch.actor.__spec__.name == "monarch_hpc.actor" and actor_mesh.Actor is Actor
        assert pickle.loads(b"cmonarch._src.actor.actor_mesh\\nValueMesh\\n.") is monarch.actor.ValueMesh

        def child():
            from monarch._src.actor.actor_mesh import _context
            code = "from monarch.config import configure; print(configure.__module__)"
            printed = subprocess.check_output([sys.executable, "-I", "-c", code], env={})
            return _context.get().actor_instance.name, printed

        print(actor_mesh._context.get(), actor_mesh._context.get(), *ask(monarch.actor.this_host(), child)[0])
        print(actor_mesh._context.get().actor_instance.actor_id.actor_name)
    """)
    assert sh.run(sys.executable, script).stdout == "None None probe b'monarch_hpc.config\\n'\nclient\n"


@pytest.mark.quick
def test_other_programs_load_nothing_of_ours(sh):
    assert sh.run(sys.executable, "-c", "import sys; print('monarch_hpc' in sys.modules)").stdout == "False\n"


@pytest.mark.quick
def test_threads_may_import_a_path_at_once(sh):
    script = sh.write(
        "script.py",
        """
        import concurrent.futures, monarch

        def load(_):
            from monarch.actor import Actor
            return Actor

        print(len(set(concurrent.futures.ThreadPoolExecutor(8).map(load, range(8)))))
        """,
    )
    assert sh.run(sys.executable, script).stdout == "1\n"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from monarch.job.kubernetes import KubernetesJob", "monarch.job.SlurmJob"),
        ("from monarch.job import SSHJob", "subclass JobTrait"),
        ("from monarch._src.spmd.host_mesh import host_mesh_from_store", "StoreJob.from_store"),
        ("from monarch._src.actor.future import Channel", "Use monarch.actor.Channel."),
        ("from monarch import remotemount", "sync_workspace"),
        ("import monarch._src.no_such_module", "public API"),
        ("from monarch.config import NoSuchName", "public API"),
    ],
)
def test_a_name_that_we_lack_is_an_import_error_with_advice(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement, {})


@pytest.mark.quick
def test_a_library_can_ask_for_a_name_that_we_lack():
    import importlib.util

    import monarch.job

    assert not hasattr(monarch.job, "SSHJob")
    assert [importlib.util.find_spec(f"monarch.job.{name}") is None for name in ("meta", "spmd")] == [True, False]


@pytest.mark.quick
def test_monarchs_module_of_the_command_runs(sh):
    assert monarch_hpc.__version__ in sh.run(sys.executable, "-m", "monarch.tools.cli", "--version").stdout


def test_a_wheel_shares_an_environment_with_torchmonarch(sh, tmp_path):
    source, env = tmp_path / "source", tmp_path / "env"
    shutil.copytree(
        REPO, source, ignore=shutil.ignore_patterns(".*", "build", "tests", "docs", "__pycache__", "*.egg-info")
    )
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", tmp_path, source], check=True
    )
    venv.create(env, symlinks=True)
    pip += ["--python", python := env / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--no-compile", *tmp_path.glob("*.whl")], check=True)
    (packages,) = env.glob("lib/python*/site-packages")
    (packages / "others.pth").write_text(f"{site.getsitepackages()[0]}\n{tmp_path}/later\n")
    script = sh.script("""
        import monarch
        from monarch_hpc.actor import this_host
        print(monarch.__name__, *ask(this_host(), lambda: __import__("monarch").__name__))
    """)

    def active(**variables):
        return sh.run(python, script, **variables).stdout.split()

    sh.write("later/monarch/left_behind.txt", "")
    assert active() == ["monarch_hpc"] * 2
    for folder in (tmp_path / "later", packages):  # It is installed for editing, or beside us.
        sh.write(folder / "monarch/__init__.py", "")
        assert active() == ["monarch"] * 2
        assert active(MONARCH_USE_HPC="1") == ["monarch_hpc"] * 2
    assert (
        f"gives torchmonarch, from {packages}"
        in sh.run(env / "bin/monarch-hpc", "doctor", "-s", "slurm", status=1).stdout
    )
    subprocess.run([*pip, "uninstall", "--yes", "monarch-hpc"], check=True)
    assert sorted(path.name for path in packages.glob("monarch*")) == ["monarch"]
