import os
import resource
import signal
import subprocess
import sys
from glob import glob

import numpy as np
import psutil
import pytest
import torch
from kit import TRUST, Cable, Probe, probes, wait_for
from shell import eventually

from monarch_hpc.actor import Actor, ActorError, SupervisionError, attach_to_workers, current_rank, endpoint

pytestmark = [pytest.mark.leak_check, pytest.mark.preload_torch]

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64]
DTYPES += [torch.complex64, torch.float8_e4m3fn, torch.uint32]


def samples(side):
    square = torch.rand(side, side, generator=torch.Generator().manual_seed(0)) * 100
    complex_ = torch.complex(square, square + 1)
    yield from (square.to(dtype) for dtype in DTYPES)
    yield from (square.t(), square[1::2, ::3], square[:1].expand(side, side), square[3, 3], square[:0])
    yield from (complex_.conj(), complex_.conj().imag, square.clone().requires_grad_(), torch.nn.Parameter(square))
    yield square.view(1, 4, side // 4, side).contiguous(memory_format=torch.channels_last)
    yield from (square.to_sparse(), square.to_sparse_csr())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("side", [8, 100, 1100])
def test_every_dtype_and_layout_arrives_equal(side):
    probe = probes()
    for sent in samples(side):
        back = probe.run.call_one(lambda tensor: tensor, sent).get()
        assert (type(back), back.requires_grad) == (type(sent), sent.requires_grad)
        torch.testing.assert_close(back, sent, rtol=0, atol=0)


def test_each_end_owns_its_tensor(place, tmp_path):
    def add_rank(tensor, array):
        tensor += current_rank().rank
        array += 1
        return tensor, array

    mesh, tensor, array = place.spawn("probe", Probe), torch.arange(3_000_000), np.zeros(1_000_000)
    mesh.run.broadcast(wait_for, tmp_path / "go")
    future = mesh.run.call(add_rank, tensor, array)
    tensor.zero_()
    array += 5
    (tmp_path / "go").touch()
    for point, (mine, ones) in future.get():
        assert torch.equal(mine, torch.arange(3_000_000) + point.rank)
        assert (ones == 1).all()
        mine.zero_()


def test_procs_pass_tensors_to_each_other(place):
    first, second = (place.slice(rank=rank).spawn("probe", Probe) for rank in (0, 1))
    relayed = first.run.call_one(lambda: second.run.call_one(torch.neg, torch.arange(2_000_000)).get())
    assert torch.equal(relayed.get(), -torch.arange(2_000_000))


def test_a_view_travels_as_its_own_elements():
    part = torch.zeros(1 << 22)[5:9]
    assert probes().run.call_one(lambda tensor: tensor.untyped_storage().nbytes(), part).get() == 16


@pytest.fixture
def cable(workers):
    cable = Cable(workers.start())
    yield cable
    cable.close()


def test_a_cast_crosses_a_hosts_link_once(cable):
    mesh = attach_to_workers(workers=[cable.url], ca=TRUST).spawn_procs({"gpus": 4}).spawn("probe", Probe)
    assert mesh.run.call(len, bytes(8 << 20)).get().values() == [8 << 20] * 4
    assert 8 << 20 < cable.carried < 9 << 20


def test_a_3_gib_tensor_arrives_whole():
    tensor = torch.arange(3 << 27)
    count, total = len(tensor), int(tensor.sum())
    future = probes().run.call_one(lambda got: (got.nbytes, int(got.sum()), int(got[-1])), tensor)
    del tensor
    assert future.get() == (3 << 30, total, count - 1)


def test_a_full_dev_shm_changes_nothing(sh):
    script = sh.script("""
        import numpy
        from monarch_hpc.actor import this_host
        assert os.statvfs("/dev/shm").f_bavail == 0
        ones = numpy.ones(1 << 22)
        print([int(back.sum()) for back in ask(this_host(), lambda: ones * 2, gpus=2)])
    """)
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    fill = "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/all"
    if subprocess.run([*unshare, fill], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    assert sh.run(*unshare, f'{fill} && exec "$0" "$1"', sys.executable, script).stdout == f"{[1 << 23] * 2}\n"


def test_a_receiver_with_no_memory_fails_that_call_alone():
    def limit():
        with open("/proc/self/statm") as file:
            size = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (100 << 20), -1))

    probe = probes()
    probe.run.call_one(limit).get()
    with pytest.raises(ActorError, match="Cannot map"):
        probe.run.call_one(len, np.zeros(200 << 20, np.uint8)).get()
    assert probe.run.call_one(len, np.zeros(1 << 20)).get() == 1 << 20


def test_a_receiver_killed_in_mid_transfer(place, faults):
    mesh = place.spawn("probe", Probe)
    pid, tensor = mesh.run.call(os.getpid).get().get(1), torch.ones(8 << 20)
    os.kill(pid, signal.SIGSTOP)
    futures = [mesh.slice(rank=rank).run.call_one(torch.sum, tensor) for rank in (1, 0)]
    os.kill(pid, signal.SIGKILL)
    assert futures[1].get() == 8 << 20
    assert isinstance(futures[0].exception(), SupervisionError)
    eventually(lambda: not shared_files())


def shared_files():
    """Return the shared memory that any process of ours holds open."""
    links = (link for child in psutil.Process().children(recursive=True) for link in glob(f"/proc/{child.pid}/fd/*"))
    return [link for link in links if "monarch-bulk" in os.path.realpath(link)]


def test_shared_memory_is_reused_only_when_nobody_reads_it(place):
    class Keeper(Actor):
        kept = ()

        @endpoint
        def take(self, tensor, keep):
            self.kept += (tensor,) * keep
            return [int(one.max()) * int(one.min()) for one in (*self.kept, tensor)]

    mesh, kept = place.spawn("keeper", Keeper), []
    for value in range(12):
        kept += [value**2] * (value % 3 == 2)
        answers = mesh.take.call(torch.full((1 << 20,), value), value % 3 == 2).get()
        assert answers.values() == [[*kept, value**2]] * 2
    mesh.stop().get()
    eventually(lambda: not shared_files())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_gradient_travels_with_its_tensor():
    def backward(model):
        leaf = torch.ones(2, requires_grad=True)
        (model(torch.tensor([1])).sum() + (3 * leaf).sum()).backward()
        return model, leaf, leaf * 2

    model, leaf, inner = probes().run.call_one(backward, torch.nn.Embedding(2, 1, sparse=True)).get()
    assert (model.weight.grad.to_dense().tolist(), leaf.grad.tolist(), inner.grad) == ([[0], [1]], [3, 3], None)
