"""`torch.autocast("cuda")` in a script that has no GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from monarch_hpc import Simulator

BF16, FP32 = torch.bfloat16, torch.float32


def dtypes(dtype):
    x, ids = torch.ones(2, 8, 8, device="cuda"), torch.zeros(2, 8, dtype=torch.int64, device="cuda")
    flat, row = torch.ones(8, 8, device="cuda"), torch.ones(8, device="cuda")
    with torch.autocast("cuda", dtype):
        low = x @ x
        made = [low, low + 1, low + x, low.softmax(0), low.sum(), low.sum(dtype=BF16), low.norm(), low**2, 2**low]
        made += [torch.einsum("bij,bjk->bik", x, x), torch.addcmul(low, low, x), torch.linalg.multi_dot([flat, flat])]
        made += [functional.linear(x, flat, row), functional.layer_norm(low, [8]), functional.conv1d(x, x)]
        made += [functional.cross_entropy(low, ids), x.double() @ x.double(), x.cpu() @ x.cpu(), ids.sum()]
        made += [functional.scaled_dot_product_attention(x, x, low), torch.mm(flat, flat, out=flat + 1)]
        with torch.autocast("cuda", enabled=False):
            made.append(x @ x)
        made.append(x @ x)
    return [one.dtype for one in [*made, x @ x]]


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_each_op_gets_the_dtype_that_torch_gives_it(dtype, monkeypatch):
    with Simulator(1, 1).mesh.activate():
        actual = dtypes(dtype)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    with FakeTensorMode():
        assert actual == dtypes(dtype)
    assert actual[:4] == [dtype, dtype, FP32, FP32]


@pytest.mark.parametrize("run", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)])
def test_training_keeps_full_gradients_and_fused_attention(run):
    sim = Simulator(1, 1)
    with sim.mesh.activate():
        layer = torch.nn.Linear(64, 64, device="cuda")
        x = torch.ones(1, 1, 8192, 64, device="cuda")
        with torch.autocast("cuda", BF16):
            out = run(lambda x: functional.scaled_dot_product_attention(x, x, layer(x)), x)
        out.sum().backward()
        assert (out.dtype, layer.weight.grad.dtype) == (BF16, FP32)
    assert sim.step()[1] < 8192**2


def test_an_op_that_torch_bans_is_refused():
    with Simulator(1, 1).mesh.activate(), torch.autocast("cuda", BF16):
        x = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(x, x)


def test_a_checkpointed_function_may_name_the_gpu():
    with Simulator(1, 1).mesh.activate():
        x = torch.ones(2, device="cuda", requires_grad=True)
        out = checkpoint(lambda x: (x * torch.tensor([1.0, 2.0], device="cuda")).sin(), x, use_reentrant=False)
        assert torch.autograd.grad(out.sum(), x)[0].is_cuda
