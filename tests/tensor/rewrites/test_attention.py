"""The workers choose attention's kernel. Here they pretend to have a GPU, and the `gpu` tests have a real one."""

import contextlib
import os

import pytest
import torch
from tensors import pretend
from tensors.tools import assert_close, on_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

import monarch_hpc as monarch
from monarch_hpc._testing import mock_mesh
from monarch_hpc.builtins.random import set_manual_seed_remote

SQUARE = (1, 2, 16, 32)
FLASH, EFFICIENT, CUDNN, MATH = "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the `gpu` tests have the real thing")


@pytest.fixture(scope="module")
def engine():
    with pretend.engine(gpus=2) as mesh:
        yield mesh


def have(*kernels):
    monarch.get_active_mesh().client.attention_kernels.clear()
    on_ranks(pretend.to_have_kernels, *kernels)


def only(*names, **options):
    return sdpa_kernel([getattr(SDPBackend, name) for name in names], **options)


def kernel_for(shapes=(SQUARE,) * 3, dtype=torch.bfloat16, **options):
    inputs = [torch.ones(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
    name = attention(*inputs, **options).grad_fn.name()
    return next((kernel for kernel in (FLASH, EFFICIENT, CUDNN) if kernel[:5].title() in name), MATH)


@without_gpu
@pytest.mark.parametrize(
    ("kernel", "size", "mask"),
    [(FLASH, 12, None), (EFFICIENT, 8, torch.bool), (EFFICIENT, 8, torch.float32), (CUDNN, 8, torch.bool)],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_each_kernel_gets_what_it_needs(engine, kernel, size, mask, mode):
    def program(device):
        query, key = torch.randn(2, 2, 3, size).to(device), torch.randn(2, 2, 5, size).to(device)
        options = {"attn_mask": torch.ones(3, 5).tril().to(device, mask), "scale": 0.3} if mask else {}
        with mode():
            return attention(query, value=key * 2, key=key, **options).cpu()

    torch.manual_seed(0)
    expected = program("cpu")
    with engine.activate():
        have(kernel), set_manual_seed_remote(0)
        assert_close(program("cuda"), expected)
        assert on_ranks(lambda: [name for name, _ in pretend.kernels])[0] == [kernel.split("_")[0].lower()]


@without_gpu
def test_the_scripts_choices_and_order_count(mesh):
    have(CUDNN, FLASH, EFFICIENT)
    assert kernel_for() == CUDNN
    with only(EFFICIENT, FLASH):
        assert kernel_for() == FLASH
    with only(EFFICIENT, FLASH, set_priority=True):
        assert kernel_for() == EFFICIENT
    with only(MATH):
        assert kernel_for() == MATH
    have(FLASH)
    with only(CUDNN), pytest.raises(RuntimeError, match="No available kernel"):
        kernel_for()


@without_gpu
def test_the_kernel_suits_the_oldest_gpu(mesh):
    have()
    on_ranks(lambda: pretend.to_have_kernels(*[CUDNN, FLASH, EFFICIENT][2 * int(os.environ["RANK"]) :]))
    assert kernel_for() == EFFICIENT
    with mesh.slice(gpu=0).activate(), monarch.coalescing():
        assert kernel_for() == CUDNN


@without_gpu
def test_few_lengths_wait(mesh):
    have(FLASH)
    for length in range(70, 130):
        kernel_for([(1, 2, 1, 32), *[(1, 2, length, 32)] * 2])
    assert on_ranks(lambda: [len(pretend.questions)])[0] == [3]


@without_gpu
def test_a_module_that_calls_attention_from_inside_torch(mesh):
    have(EFFICIENT)
    x = torch.ones(4, 1, 16, device="cuda")
    torch.nn.MultiheadAttention(16, 2, device="cuda")(x, x, x, need_weights=False)
    assert on_ranks(lambda: pretend.kernels)[0] == [("efficient", None)]


def test_with_no_workers_the_kernel_suits_the_shapes():
    mesh = mock_mesh(1, 1)
    with mesh.activate():
        assert kernel_for(is_causal=True) == FLASH
        assert kernel_for([(1, 4, 16, 32), SQUARE, SQUARE], enable_gqa=True) == FLASH
        assert kernel_for([(1, 2, 4, 32), SQUARE, SQUARE], is_causal=True) == EFFICIENT
        assert kernel_for([(1, 2, 16, 320)] * 3) == kernel_for([SQUARE, SQUARE, (1, 2, 16, 64)]) == EFFICIENT
        assert kernel_for(dtype=torch.float32) == EFFICIENT
        assert kernel_for([(3, 2, 16, 32), SQUARE, SQUARE]) == kernel_for(dtype=torch.float64) == MATH
        for kernel in (FLASH, EFFICIENT, CUDNN, MATH):
            x = torch.ones(SQUARE, device="cuda", dtype=torch.float16, requires_grad=True)
            mask = None if kernel == FLASH else torch.ones(16, 16, device="cuda", dtype=torch.bool)
            with only(kernel):
                assert torch.autograd.grad(attention(x, x, x, mask, 0.5).sum(), x)[0].shape == SQUARE
    mesh.exit()


@pytest.fixture
def same_threads(engine):
    before = torch.get_num_threads()
    with engine.activate():
        torch.set_num_threads(on_ranks(torch.get_num_threads)[0])
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kernels", [(FLASH, MATH), (MATH,)])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_on_the_cpu_it_is_torchs_bit_for_bit(engine, same_threads, kernels, mode):
    def program():
        results, mask = [], torch.rand(40, 40) > 0.3
        for options in [{}, {"is_causal": True}, {"attn_mask": mask}, {"dropout_p": 0.2}]:
            inputs = [torch.randn(2, 2, 40, 16, requires_grad=True) for _ in range(3)]
            with only(*kernels), mode():
                results.append(out := attention(*inputs, **options))
            results += torch.autograd.grad(out.square().sum(), inputs) if out.requires_grad else []
        return [one.detach() for one in results]

    torch.manual_seed(0)
    expected = program()
    with engine.activate():
        set_manual_seed_remote(0)
        assert_close(program(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padding", [[False, True, True], [True, False, False]])
def test_an_encoder_in_inference_pads_as_torchs_does(engine, padding):
    def program():
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 2, norm=torch.nn.Linear(8, 8)).eval()
        with torch.no_grad():
            return encoder(torch.randn(2, 3, 8), src_key_padding_mask=torch.tensor([padding, [False] * 3]))

    torch.manual_seed(0)
    expected = program()
    with engine.activate():
        set_manual_seed_remote(0)
        assert_close(program(), expected)
