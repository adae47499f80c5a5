import pytest
import torch
from kit import Probe, procs

from monarch_hpc import config
from monarch_hpc.rdma import RDMABuffer
from monarch_hpc.rdma.backends import agents

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("count", [10, 1_000_000])
@pytest.mark.parametrize("backend", ["tcp", "nixl"])
def test_cuda_memory_is_read_and_written(count, backend, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    if backend == "nixl" and not agents.package():
        pytest.skip("needs NIXL")

    def double(buffer):
        into = torch.zeros(count, dtype=torch.int64, device="cuda")
        buffer.read_into(into).get()
        buffer.write_from(into * 2).get()
        return into

    with config.configured(rdma_backend=backend, rdma_allow_tcp_fallback=backend == "tcp"):
        place, data = procs(), torch.arange(count, device="cuda")
        seen = place.spawn("probe", Probe).run.call_one(double, RDMABuffer(data)).get()
    place.stop().get()
    assert torch.equal(seen, torch.arange(count))  # Results arrive on the CPU.
    assert torch.equal(data.cpu(), seen * 2)


def test_transfers_wait_for_side_streams():
    data, side = torch.zeros(8, device="cuda"), torch.cuda.Stream()
    buffer, seen = RDMABuffer(data), torch.zeros(8)
    torch.cuda.synchronize()

    def fill_late(value):
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
            data.fill_(value)

    fill_late(1)
    buffer.read_into(seen).get()
    assert seen.tolist() == [1] * 8
    fill_late(2)
    buffer.write_from(seen * 3).get()
    torch.cuda.synchronize()
    assert data.tolist() == [3] * 8
