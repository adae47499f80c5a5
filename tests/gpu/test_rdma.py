import pytest
import torch
from kit import Probe, procs

from monarch_hpc.rdma import RDMABuffer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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
