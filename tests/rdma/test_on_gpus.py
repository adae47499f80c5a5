import pytest
import torch
from kit import Probe, procs

from monarch_hpc.rdma import RDMABuffer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_cuda_memory_is_read_and_written(count):
    def double(buffer):
        into = torch.zeros(count, dtype=torch.int64, device="cuda")
        buffer.read_into(into).get()
        buffer.write_from(into * 2).get()
        return into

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
