"""Autocast, GradScaler and CUDA's own kernels from a script with no GPU, on workers that pretend to have one."""

import sys

import pytest
import torch
from tensors import pretend
from tensors.tools import assert_close, on_ranks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import monarch_hpc as monarch
from monarch_hpc.builtins.random import set_manual_seed_remote

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the `gpu` tests have the real thing"),
    pytest.mark.filterwarnings("ignore:.*(CUDA is not available|is deprecated)"),
]
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(scope="module")
def engine():
    with pretend.engine(gpus=1) as mesh:
        yield mesh


def product():
    x = torch.ones(2, 2, device="cuda")
    return (x @ x).dtype


def train(device, autocast, new_scaler, run=lambda f, x: f(x), **options):
    """The first steps overflow. The weights are used twice, so their gradients show whether one cast was shared."""
    layer, x = torch.nn.Linear(4, 4).to(device), torch.randn(8, 4).to(device)
    optimizer, history = torch.optim.SGD(layer.parameters(), 0.1, **options), []
    scaler = new_scaler(init_scale=2.0**21, backoff_factor=0.125, growth_interval=2)
    for _ in range(5):
        optimizer.zero_grad()
        with autocast():
            out = run(lambda x: layer(layer(x).relu()), x)
        scaler.scale(out.float().square().mean()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        history.append((out.dtype, scaler.get_scale()))
    return history, layer.weight.detach().cpu()


@pytest.mark.parametrize(
    ("is_old", "options"),
    [
        (False, {}),
        (True, {"foreach": True}),
        (False, {"fused": True}),
        (False, {"run": lambda f, x: checkpoint(f, x, use_reentrant=False)}),
    ],
)
def test_float16_training_scales_and_skips_as_torch_does(engine, is_old, options):
    torch.manual_seed(0)
    history, weight = train("cpu", lambda: torch.autocast("cpu", FP16), lambda **more: torch.GradScaler("cpu", **more))
    assert history[0] == (FP16, 2.0**18)
    assert history[-1][1] > history[-2][1] or history[-2][1] > history[-3][1]
    new = (lambda: torch.autocast("cuda"), torch.amp.GradScaler)
    with engine.activate():
        set_manual_seed_remote(0)
        actual = train("cuda", *((torch.cuda.amp.autocast, torch.cuda.amp.GradScaler) if is_old else new), **options)
        assert actual[0] == history
        assert_close(actual[1], weight, rtol=0, atol=1e-7)


def test_a_context_may_be_made_and_entered_outside_the_mesh(engine):
    half, off = torch.autocast("cuda"), torch.autocast("cuda", BF16, enabled=False)
    decorated = torch.autocast("cuda", BF16)(product)
    with half:
        assert not torch.is_autocast_enabled("cuda")
        with engine.activate():
            x = torch.ones(2, 2, device="cuda")
            with off:
                assert (product(), decorated(), product()) == (FP32, BF16, FP32)
            with monarch.no_mesh.activate(), off:
                pass
            assert product() is FP16
        assert (torch.is_autocast_enabled("cuda"), (x @ x).dtype) == (False, FP16)
    with engine.activate():
        assert (product(), decorated()) == (FP32, BF16)


def test_what_torch_has_switched_off_unseen_is_refused(sh):
    script = sh.script("""
        import torch

        def product():
            x = torch.ones(2, 2, device="cuda")
            return (x @ x).dtype

        @torch.autocast("cuda", enabled=False)
        def in_a_library():
            return product()

        def attempt(function):
            try:
                print(function())
            except RuntimeError as error:
                print(str(error).split(" made ")[1][:16])

        early, scaler = torch.autocast("cuda"), torch.amp.GradScaler()
        from monarch_hpc._testing import mock_mesh

        with early, (mesh := mock_mesh(1, 1)).activate():
            attempt(product)
        unused = torch.amp.GradScaler(enabled=False)
        with mesh.activate():
            attempt(early(product))
            attempt(early(lambda: (torch.ones(2) @ torch.ones(2)).dtype))
            attempt(torch.autocast("cuda")(in_a_library))
            attempt(lambda: scaler.scale(torch.ones(1, device="cuda")))
            attempt(lambda: unused.scale(torch.ones(1, device="cuda")).dtype)
    """)
    early, full = "before the tenso", "torch.float32"
    assert sh.run(sys.executable, script).stdout.splitlines() == [early, early, full, full, "outside the mesh", full]


@pytest.mark.parametrize(("cast_inputs", "expected"), [(None, [FP16, FP16]), (FP32, [FP32, FP32])])
def test_custom_functions(mesh, cast_inputs, expected):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast_inputs)
        def forward(ctx, x):
            seen.append((x @ x).dtype)
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            seen.append(product())
            return grad

    with torch.autocast("cuda"):
        out = Square.apply(torch.ones(2, 2, device="cuda", dtype=FP16, requires_grad=True))
    out.sum().backward()
    assert seen == expected


def test_the_cache_of_weights_lasts_as_long_as_torchs(engine):
    def program(device):
        weight, seen = torch.ones(1, 1, device=device, requires_grad=True), []
        for options, between in [({}, int), ({"cache_enabled": False}, int), ({}, torch.clear_autocast_cache)]:
            with torch.autocast(device, BF16, **options):
                for _ in range(2):
                    seen.append((weight @ weight).item())
                    weight.data.add_(1), between()
        return seen

    expected = program("cpu")
    with engine.activate():
        assert program("cuda") == expected == [1, 1, 9, 16, 25, 36]


def test_a_recurrent_network_is_cast_as_a_whole(mesh):
    with torch.autocast("cuda"):
        out, (_, cell) = torch.nn.LSTM(2, 2, device="cuda")(torch.ones(3, 1, 2, device="cuda"))
    assert (out.dtype, cell.dtype) == (FP16, FP16)


def test_dropout_is_fused_and_a_checkpoint_draws_it_again(mesh):
    x = torch.ones(64, device="cuda", requires_grad=True)
    assert "NativeDropout" in functional.dropout(x).grad_fn.name()
    assert functional.dropout(x, training=False) is x
    out = checkpoint(functional.dropout, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


def test_cuda_functions_mean_the_workers_gpus(mesh):
    def install():
        torch.cuda.max_memory_allocated = lambda: 7
        torch.cuda.synchronize = lambda: pretend.kernels.append("synchronize")
        torch.cuda.empty_cache = lambda: pretend.kernels.append("empty_cache")

    on_ranks(install)
    torch.cuda.empty_cache(), torch.cuda.synchronize("cuda:0")
    assert on_ranks(lambda: pretend.kernels) == [["empty_cache", "synchronize"]]
    assert torch.cuda.max_memory_allocated() == 7
    with monarch.no_mesh.activate():
        assert torch.cuda.max_memory_allocated() == 0


def test_the_old_ways_to_name_a_device(mesh):
    x = torch.ones(1, 2, 3, 3).cuda(memory_format=torch.channels_last)
    assert (x.get_device(), x.cpu().get_device(), x.type(), x.stride(1)) == (0, -1, "torch.cuda.FloatTensor", 1)
    for name in ("torch.cuda.HalfTensor", torch.cuda.HalfTensor, x.half().type()):
        assert x.cpu().type(name).type() == "torch.cuda.HalfTensor"
    assert (x.type(torch.int32).type(), x.type(torch.IntTensor).type()) == ("torch.cuda.IntTensor", "torch.IntTensor")


def test_a_convolution_keeps_its_channels_last(mesh):
    x = torch.ones(2, 4, 6, 6, device="cuda").to(memory_format=torch.channels_last).requires_grad_()
    out = torch.nn.Conv2d(4, 4, 3, device="cuda")(x)
    assert (out.stride(1), torch.autograd.grad(out.sum(), x)[0].stride(1)) == (1, 1)
    assert out.sum().item() == pytest.approx(out.contiguous().sum().item(), abs=1e-3)


def test_functions_of_torch_that_make_tensors_on_their_inputs_device(mesh):
    x = torch.ones(3, 1, 4, device="cuda")
    assert torch.nn.MultiheadAttention(4, 1, add_zero_attn=True, device="cuda")(x, x, x)[1].shape == (1, 3, 4)
    bags = torch.nn.EmbeddingBag(3, 1, mode="sum", device="cuda")
    bags(torch.tensor([[0, 0], [2, 0]], device="cuda")).sum().backward()
    assert bags.weight.grad.tolist() == [[3], [0], [1]]


def test_moving_a_module_keeps_its_parameters(mesh):
    model, seen = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2))), []
    model[1].weight = weight = torch.nn.init.constant_(model[0].weight, 2)
    weight.register_hook(lambda grad: seen.append(grad.device.type))
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.item()))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    for device, dtype in [("cpu", FP32), ("cuda", FP16), ("cpu", FP32)]:
        out = model.to(device, dtype)(torch.ones(1, device=device, dtype=dtype))
        out.backward()
    optimizer.step()
    assert model[0].weight is model[1].weight is weight
    assert (seen, weight.item()) == (["cpu", 4, "cuda", 8, "cpu", 12], -10)
