import gc
import os
import pickle
import signal
import sys
import warnings

import pytest
import torch
from kit import Probe, probes, wait_for

from monarch_hpc import config
from monarch_hpc.actor import SupervisionError, endpoint
from monarch_hpc.rdma import (
    RDMAAction,
    RDMABuffer,
    RDMATcpFallbackWarning,
    get_rdma_backend,
    is_ibverbs_available,
    is_rdma_available,
)

pytestmark = [pytest.mark.leak_check, pytest.mark.preload_torch]


@pytest.fixture(params=["tcp", "nixl"])
def backend(request, monkeypatch):
    """NIXL runs over UCX's TCP on loopback, and may not fall back to ours."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    config.configure(rdma_backend=request.param, rdma_allow_tcp_fallback=request.param == "tcp")
    return request.param


class Owner(Probe):
    @endpoint
    def offer(self, count):
        self.data = torch.arange(count + 2)
        return RDMABuffer(self.data[1:-1])

    @endpoint
    def read(self):
        return self.data


def pull(buffer):
    into = torch.full((buffer.size() // 8 + 1,), -1)
    assert buffer.read_into(into).get() is None
    return into


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_anyone_reads_and_writes_while_the_owner_is_busy(backend, place, tmp_path, count):
    config.configure(rdma_max_chunk_size_mb=1)
    owner, other = place.slice(rank=0).spawn("owner", Owner), place.slice(rank=1).spawn("other", Probe)
    buffer, expected = owner.offer.call_one(count).get(), torch.arange(count + 2)
    owner.run.broadcast(wait_for, tmp_path / "go")
    assert (buffer.size(), "owner" in buffer.owner, buffer.backend) == (8 * count, True, backend)
    assert len(pickle.dumps(buffer)) < 4096
    for run in (lambda function, *args: other.run.call_one(function, *args).get(), lambda f, *args: f(*args)):
        assert torch.equal(run(pull, buffer), torch.cat([expected[1:-1], torch.tensor([-1])]))
        expected[1:-2] *= 3
        run(lambda source: buffer.write_from(source).get(), expected[1:-2])
    (tmp_path / "go").touch()
    assert torch.equal(owner.read.call_one().get(), expected)


def test_the_controller_exposes_live_memory_until_it_is_dropped(backend, place):
    other, data = place.slice(rank=1).spawn("other", Probe), torch.zeros(500_000, dtype=torch.int64)
    buffer = RDMABuffer(data)
    data += 7
    del data
    gc.collect()
    assert other.run.call_one(pull, buffer).get()[:-1].eq(7).all()
    assert other.run.call_one(lambda: buffer.drop().get()).get() is buffer.drop().get() is None
    with pytest.raises(Exception, match=r"^RdmaAction.submit failed:.*dropped"):
        pull(buffer)


def test_bytes_are_copied_whatever_the_types(backend):
    into = torch.zeros(2, dtype=torch.int16)
    buffer = RDMABuffer(memoryview(b"\1\0\0\1"))
    buffer.read_into(into).get()
    assert into.tolist() == [1, 256]
    with pytest.raises(ValueError, match="read-only"):
        buffer.write_from(into)
    with pytest.raises(ValueError, match="read-only"):
        buffer.read_into(memoryview(bytes(4)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.zeros(2, 2), "1-d"),
        (torch.zeros(4)[::2], "contiguous"),
        (memoryview(bytes(4))[::2], "contiguous"),
        ([1], "tensor"),
        (torch.zeros(0), "size 0"),
    ],
)
def test_bad_memory(data, message):
    buffer = RDMABuffer(torch.zeros(1))
    for use in (RDMABuffer, buffer.read_into, buffer.write_from):
        with pytest.raises(ValueError, match=message):
            use(data)


def test_bad_arguments_raise_at_the_call():
    buffer = RDMABuffer(torch.zeros(2))
    with pytest.raises(ValueError, match="fewer"):
        buffer.read_into(torch.zeros(1))
    with pytest.raises(ValueError, match="more"):
        buffer.write_from(torch.zeros(3))
    with pytest.raises(OverflowError):
        buffer.read_into(torch.zeros(2), timeout=-1)
    for atomic in (RDMAAction().fetch_add, RDMAAction().compare_and_swap):
        with pytest.raises(NotImplementedError):
            atomic(buffer, 1)


def test_an_action_is_a_batch_that_can_run_again(backend):
    owners = probes(Owner, gpus=3)
    first, second, third = owners.offer.call(2).get().values()
    source, into = torch.tensor([0, 0]), torch.tensor([0, 0])
    action = RDMAAction().write_remote(first, source).write_remote(second, source).read_remote(into, third)
    for value in (5, 6):
        source.fill_(value)
        assert action.submit().get() is None
        assert [int(data[1]) for data in owners.read.call().get().values()] == [value, value, 1]
    assert into.tolist() == [1, 2]
    assert RDMAAction().submit().get() is None


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_a_silent_or_dead_owner_fails_the_transfer(backend, place, faults, count):
    owner = place.slice(rank=0).spawn("owner", Owner)
    buffer, pid = owner.offer.call_one(count).get(), owner.run.call_one(os.getpid).get()
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(Exception, match=r"^RdmaAction.submit failed:.*timed out"):
        buffer.write_from(torch.arange(count), timeout=0.3).get()
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(Exception, match=r"^RdmaAction.submit failed:"):
        pull(buffer)


def test_a_reader_killed_in_mid_transfer_harms_nobody(backend, place, faults):
    def read_and_die(buffer):
        buffer.read_into(into := torch.zeros(buffer.size() // 8, dtype=torch.int64))
        while not into[0]:
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    owner = place.slice(rank=0).spawn("owner", Owner)
    buffer = owner.offer.call_one(10_000_000).get()
    with pytest.raises(SupervisionError):
        place.slice(rank=1).spawn("reader", Probe).run.call_one(read_and_die, buffer).get()
    assert torch.equal(pull(buffer)[:-1], torch.arange(1, 10_000_001))


def test_a_buffer_over_2_gib(backend):
    buffer = probes(Owner).offer.call_one((1 << 28) + 8).get()
    into = pull(buffer)
    assert (int(into[-2]), int(into[:-1].sum())) == ((1 << 28) + 8, ((1 << 28) + 8) * ((1 << 28) + 9) // 2)


def test_the_backend_is_named_truthfully():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (get_rdma_backend(), is_ibverbs_available(), RDMABuffer(torch.zeros(1)).backend) == ("tcp", False, "tcp")
    with pytest.warns(DeprecationWarning, match="is_ibverbs_available"):
        assert is_rdma_available() is False
    config.configure(rdma_allow_tcp_fallback=False)
    assert get_rdma_backend() == "none"
    with pytest.raises(RuntimeError, match="RDMA is not available"):
        RDMABuffer(torch.zeros(1))


def test_nixl_is_used_only_where_it_was_chosen_and_falls_back_aloud(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with pytest.raises(ValueError, match='"tcp" or "nixl"'):
        config.configure(rdma_backend="ibverbs")
    bystander = probes()
    config.configure(rdma_backend=" NIXL")
    buffer = probes(Owner).offer.call_one(3).get()
    seen = bystander.run.call_one(lambda: (pull(buffer).tolist(), any("nixl_cu" in name for name in sys.modules)))
    assert (buffer.backend, seen.get()) == ("nixl", ([1, 2, 3, -1], False))

    def pull_with_no_device():
        os.environ["UCX_NET_DEVICES"] = "none"
        with pytest.warns(RDMATcpFallbackWarning, match="went by TCP"):
            return pull(buffer).tolist()

    assert probes().run.call_one(pull_with_no_device).get() == [1, 2, 3, -1]


def test_nothing_lands_after_a_timeout(backend):
    owner = probes(Owner)
    buffer, pid = owner.offer.call_one(1_000_000).get(), owner.run.call_one(os.getpid).get()
    into = pull(buffer).zero_()
    os.kill(pid, signal.SIGSTOP)
    assert isinstance(buffer.read_into(into, timeout=0.2).exception(), TimeoutError)
    os.kill(pid, signal.SIGCONT)
    assert (pull(buffer)[-2], into.any()) == (1_000_000, False)
