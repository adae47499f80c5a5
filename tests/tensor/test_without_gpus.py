"""What the engine decides for GPUs, as far as that shows without one."""

import json
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
from kit import ask, note, notes, wait_for
from shell import eventually
from tensors.tools import on_ranks

import monarch_hpc as monarch
from monarch_hpc.actor import this_host


@pytest.mark.skipif(torch.cuda.is_available(), reason="the `gpu` tests have the real thing")
def test_with_nccl_streams_launch_in_the_scripts_order(tmp_path):
    def pretend():
        from monarch_hpc.tensor.worker import nccl

        nccl.is_available = lambda: True
        nccl.new_backend = lambda store, rank, size, timeout: torch.distributed.ProcessGroupGloo(
            torch.distributed.HashStore(), 0, 1
        )

    def is_waiting():
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return any(frame.f_code.co_name == "begin" for stack in stacks for frame, _ in stack)

    launch = monarch.remote(lambda group, name: note(tmp_path / "order", name), propagate="inspect")
    first, second, other = map(monarch.Stream, ("first", "second", "other"))
    with monarch.local_mesh(gpus_per_host=1) as mesh, mesh.activate():
        on_ranks(pretend)
        group = mesh.process_group("gpu")
        with first.activate():
            monarch.remote(wait_for, propagate="inspect")(tmp_path / "go")
            launch(group, "first")
        with second.activate():
            launch(group, "second")
        with other.activate():
            eventually(lambda: notes(tmp_path / "order") or on_ranks(is_waiting)[0])
        (tmp_path / "go").touch()
    assert notes(tmp_path / "order") == ["first", "second"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the `gpu` tests have the real thing")
def test_actors_and_the_streams_of_a_slice_share_the_procs_gpu():
    def pretend():
        """Leave torch's own start of CUDA, over a driver that only has a current device for each thread."""
        thread, cuda = threading.local(), torch.cuda
        torch._C._cuda_init, torch._C._cuda_getDeviceCount, cuda.device_count = int, int, lambda: 4
        torch._C._cuda_setDevice = lambda index: setattr(thread, "device", index)
        torch._C._cuda_getDevice = lambda: getattr(thread, "device", 0)
        cuda._cudart, cuda.Stream, cuda.set_stream = object(), str, lambda stream: setattr(thread, "is_side", True)
        cuda.look = lambda: (cuda.is_initialized(), torch._C._cuda_getDevice(), hasattr(thread, "is_side"))

    procs, side = this_host().spawn_procs({"gpus": 3}, pretend), monarch.Stream("side")
    mesh = monarch.spawn_tensor_engine(procs.slice(gpus=slice(1, 3)))

    def look():
        with mesh.activate(), side.activate():
            aside = on_ranks(lambda: torch.cuda.look())
        with mesh.activate():
            return on_ranks(lambda: torch.cuda.look()), aside

    assert look() == ([(False, 0, False)] * 2,) * 2
    assert ask(procs, lambda: torch.cuda.current_device()) == [0, 1, 2]
    assert look() == ([(True, 1, False), (True, 2, False)], [(True, 1, True), (True, 2, True)])
    mesh.exit()
    procs.stop().get(60)


@pytest.mark.parametrize(("version", "status"), [("2.5.1", 1), ("3.0.0", 0)])
def test_an_unsupported_torch_is_named(sh, version, status):
    source = f"import torch, monarch_hpc; torch.__version__ = {version!r}; monarch_hpc.Tensor"
    assert f"but this is torch {version}" in sh.run(sys.executable, "-c", source, status=status).stderr


def test_plain_torch_is_left_alone(sh):
    output = sh.run(sys.executable, Path(__file__).with_name("plain_torch.py")).stdout
    assert json.loads(output) == {"imported": [], "running": [], "exited": []}
