"""Starting and ending engines, activation, views and ranks."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist
from kit import Probe
from shell import alive
from tensors.tools import fail_on, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc._testing import mock_mesh
from monarch_hpc.actor import local_proc_mesh, this_host

PATHS = {
    "": "Tensor DeviceMesh RemoteProcessGroup get_active_mesh no_mesh reduce reduce_ to_mesh slice_mesh inspect "
    "fetch_shard call_on_shard_and_fetch remote function_resolvers Stream get_active_stream coalescing grad_generator "
    "grad_function OpaqueRef RemoteException Future NDSlice Shape Extent python_local_mesh local_mesh timer builtins",
    ".mesh_controller": "spawn_tensor_engine RemoteException",
    ".fetch": "fetch_shard inspect call_on_shard_and_fetch",
    ".common.device_mesh": "DeviceMesh RemoteProcessGroup no_mesh get_active_mesh",
    ".common.tensor": "Tensor",
    ".common.remote": "remote call_on_shard_and_fetch",
    ".common.stream": "Stream",
    ".common._coalescing": "coalescing compile",
    ".common.invocation": "RemoteException DeviceException",
    ".common.opaque_ref": "OpaqueRef",
    ".gradient": "GradientGenerator",
    ".gradient_generator": "grad_generator grad_function gradient_execution_order",
    ".cached_remote_function": "remote_autograd_function",
    ".opaque_object": "OpaqueObject opaque_method",
    ".opaque_module": "OpaqueModule",
    ".python_local_mesh": "python_local_mesh",
}


@pytest.mark.parametrize("path", PATHS)
def test_monarchs_import_paths_work(path):
    module = importlib.import_module(f"monarch_hpc{path}")
    assert [name for name in PATHS[path].split() if not hasattr(module, name)] == []


def test_activation_works_bare_or_in_blocks_that_nest(engine):
    row = engine.slice(dp=1)
    with pytest.raises(ValueError, match="No mesh is active"):
        monarch.get_active_mesh()
    engine.activate()
    assert torch.ones(1).mesh is engine
    with row.activate():
        assert monarch.get_active_mesh() is row
        with monarch.no_mesh.activate():
            assert type(torch.ones(1)) is torch.Tensor
        assert torch.ones(1).mesh is row
        with pytest.raises(ValueError, match="activated last"):
            engine.deactivate()
    assert monarch.get_active_mesh() is engine
    engine.deactivate()
    assert type(torch.ones(1)) is torch.Tensor


def test_views(engine):
    assert (engine.names, engine.sizes, len(engine), engine.size("tp")) == (("dp", "tp"), {"dp": 2, "tp": 2}, 4, 2)
    assert list(engine.slice(tp=1).processes) == [1, 3]
    assert isinstance(engine.processes, monarch.NDSlice)
    assert engine.flatten("all").split(all=("a", "b"), a=2).rename(a="dp", b="tp") is engine
    assert engine.rename(dp="x") is not engine
    with pytest.warns(DeprecationWarning, match="slice"):
        assert engine(dp=0) is engine.slice(dp=0)


def test_tables_say_where_ranks_are(engine, procs):
    host = os.uname().nodename
    assert engine.to_table() == procs.to_table() == f"{host}.gpu[0]  {host}.gpu[1]\n{host}.gpu[2]  {host}.gpu[3]"
    assert mock_mesh(2, 1).to_table() == "host0.gpu[0]\nhost1.gpu[0]"


def test_ranks(mesh):
    rank = mesh.rank("dp")
    assert (rank.shape, rank.dtype, rank.device.type) == ((), torch.int64, "cpu")
    assert shards(rank) == [0, 0, 1, 1]
    assert shards(mesh.rank(("tp", "dp"))) == [0, 2, 1, 3]
    assert {name: shards(rank) for name, rank in mesh.ranks.items()} == {"dp": [0, 0, 1, 1], "tp": [0, 1, 0, 1]}
    with pytest.raises(KeyError, match="pp"):
        mesh.rank("pp")
    with mesh.slice(tp=1).activate() as column:
        assert mesh.rank("tp").mesh is column
        assert shards(mesh.rank("tp")) == [1, 1]
        assert shards(column.process_idx()) == [1, 3]
    with pytest.raises(ValueError, match="Activate a slice"):
        mesh.slice(tp=1).rank("dp")


def test_process_groups_fit_torch_distributed(mesh):
    @monarch.remote(propagate=lambda tensor, group: (tensor.clone(), tensor.clone()))
    def use(tensor, group):
        total, first = tensor.clone(), tensor.clone()
        dist.all_reduce(total, group=group)
        dist.broadcast(first, src=dist.get_global_rank(group, 0), group=group)
        dist.barrier(group=group)
        return total, first

    group = mesh.process_group("dp")
    assert isinstance(group, monarch.RemoteProcessGroup)
    assert (group.dims, group.size()) == (("dp",), 2)
    assert group is not mesh.process_group("dp")
    assert [shards(one) for one in use(mesh.process_idx(), group)] == [[2, 4, 2, 4], [0, 1, 0, 1]]
    assert on_ranks(lambda group: (dist.get_rank(group), dist.get_world_size(group)), group)[2] == (1, 2)
    assert shards(use(mesh.process_idx(), mesh.process_group(("dp", "tp")))[0]) == [6] * 4
    with mesh.slice(dp=0).activate(), pytest.raises(TypeError, match="WRONG_MESH"):
        use(torch.ones(1), group)
    group.drop()
    with pytest.raises(TypeError, match="DROPPED"):
        use(torch.ones(1), group)


def test_exit_raises_the_first_unreported_failure_once_and_leaves_the_procs(procs):
    mesh = monarch.spawn_tensor_engine(procs)
    with mesh.activate():
        with pytest.raises(monarch.RemoteException):
            monarch.inspect(fail_on(torch.ones(1), 0))
        fail_on(torch.ones(1), 2)
        fail_on(torch.ones(1), 1)
    with pytest.raises(monarch.RemoteException, match="on rank 2"):
        mesh.slice(dp=0).exit()
    mesh.client.shutdown()
    with mesh.activate(), pytest.raises(RuntimeError, match="has exited"):
        torch.ones(1)
    again = monarch.spawn_tensor_engine(procs)
    with again.activate():
        assert shards(again.process_idx().reduce(())) == [6] * 4
    again.exit()


def test_exit_waits_for_issued_work(procs, tmp_path):
    mesh = monarch.spawn_tensor_engine(procs.slice(dp=1, tp=1))
    with mesh.activate():
        monarch.remote("time.sleep", propagate="inspect")(0.2)
        monarch.remote(lambda: (tmp_path / os.environ["RANK"]).touch(), propagate="inspect")()
    mesh.exit()
    assert os.listdir(tmp_path) == ["0"]


def test_exit_gives_up_on_work_that_never_ends(monkeypatch):
    monkeypatch.setattr("monarch_hpc.tensor.engine.connection._EXIT_TIMEOUT", 0.5)
    with monarch.configured(stop_actor_timeout="500ms", mesh_terminate_timeout="500ms"):
        procs = this_host().spawn_procs({"gpus": 1})
        mesh = monarch.spawn_tensor_engine(procs)
        with mesh.activate():
            monarch.remote("time.sleep", propagate="inspect")(3600)
        with pytest.raises(TimeoutError, match="did not finish"):
            mesh.exit()
        with mesh.activate(), pytest.raises(RuntimeError, match="has exited"):
            torch.ones(1)
        assert procs.spawn("probe", Probe).run.call_one(int).get() == 0
        procs.stop().get()


def test_proc_meshes_share_one_engine_with_their_views_and_actors():
    procs = this_host().spawn_procs({"gpus": 2})
    probes = procs.spawn("probe", Probe)
    with procs.activate():
        assert on_ranks(os.getpid) == probes.run.call(os.getpid).get().values()
        assert list(procs.rank_tensors()) == list(procs.extent)
        second = procs.rank_tensor("gpus").slice_mesh(gpus=1).to_mesh(procs.slice(gpus=0))
    with procs.slice(gpus=0).activate():
        assert (second + torch.ones(())).item() == 2
    procs.stop().get()


@pytest.mark.parametrize(("ranks", "sums"), [(1, [1]), (2, [3, 3])])
def test_an_engine_runs_on_threads_of_this_process(ranks, sums, monkeypatch):
    monkeypatch.setenv("RANK", "the script's")
    procs = local_proc_mesh(gpus=ranks)
    with procs.activate() as mesh:
        assert shards((mesh.rank("gpus") + 1).reduce("gpus")) == sums
    assert os.environ["RANK"] == "the script's"  # Later procs and jobs would inherit another.
    mesh.exit()
    procs.stop().get()


def test_quick_meshes_stop_their_procs():
    with monarch.local_mesh(hosts=2, gpus_per_host=1, other="ignored") as mesh, mesh.activate():
        assert mesh.sizes == {"host": 2, "gpu": 1}
        pids = on_ranks(os.getpid)
    assert not any(map(alive, pids))
    importlib.import_module("monarch_hpc.python_local_mesh")
    mesh = monarch.python_local_mesh()
    assert mesh.sizes == {"host": 1, "gpu": max(torch.cuda.device_count(), 1)}
    mesh.exit()


def test_a_mock_mesh_checks_everything_and_fetches_zeros():
    mesh = mock_mesh(2, 8)
    with mesh.activate():
        gathered = torch.ones(3).reduce("gpu", "stack")
        assert monarch.inspect(gathered).tolist() == [[0] * 3] * 8
        assert monarch.remote(lambda x: x[0])(gathered).shape == (3,)
        assert gathered.sum().item() == 0
        with pytest.raises(TypeError, match="WRONG_MESH"):
            gathered + gathered.slice_mesh(host=0).to_mesh(mesh.slice(host=1))
    mesh.exit()
    with pytest.raises(ValueError, match="'host' needs a whole size"):
        mock_mesh(0, 1)
    with pytest.raises(TypeError, match="takes a ProcMesh"):
        monarch.spawn_tensor_engine(mesh)


def test_a_script_that_never_calls_exit_still_finishes_its_work(sh):
    sh.write(
        "script.py",
        """
        import sys
        import monarch_hpc as monarch
        assert "torch" not in sys.modules
        monarch.python_local_mesh().activate()
        monarch.remote(lambda: open("done", "w").close(), propagate="inspect")()
        monarch.remote(lambda: 1 / 0, propagate="inspect")()
        """,
    )
    assert "ZeroDivisionError" in sh.run("python", "script.py").stderr
    assert (sh.folder / "done").exists()


def test_a_script_may_end_with_a_mock_mesh_still_active(sh):
    sh.write(
        "script.py",
        """
        import sys
        from monarch_hpc._testing import mock_mesh

        mock_mesh(1, 2).activate()
        sys.kept = list(sys.modules.values())  # Python empties the modules that are still in use at the very end.
        """,
    )
    assert sh.run("python", "script.py").stderr == ""
