"""`cuda_programs.py NAME DEVICE GPUS` compares a program on a mesh and on plain torch. Procs see those GPUs."""

import contextlib
import sys

import torch
from torch.nn import functional
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

import monarch_hpc as monarch
from monarch_hpc.actor import Actor, default_bootstrap_cmd, endpoint, this_host


def seeds(device):
    module = torch.cuda if device == "cuda" else torch
    drawn = [torch.rand(8, device=device), torch.rand(8), torch.randperm(9, device=device)]
    state = module.get_rng_state()
    drawn.append(torch.randn(1000, device=device))
    module.set_rng_state(state)
    drawn.append(torch.randn(1000, device=device))
    x = torch.ones(1000, device=device, requires_grad=True)
    out = checkpoint(functional.dropout, x, use_reentrant=False)
    module.manual_seed(7)
    return [], [*drawn, out, *torch.autograd.grad(out.sum(), x), torch.rand(8, device=device)]


def flags(device):
    x, results = torch.randn(256, 256, device=device), []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        results.append(x @ x)
    for allows in (False, True):
        torch.backends.cudnn.allow_tf32 = allows
        results.append(functional.conv2d(x.view(4, 64, 16, 16), x.view(256, 64, 2, 2)))
    torch.use_deterministic_algorithms(True)
    places = torch.zeros(256, dtype=torch.int64, device=device)
    results += [torch.zeros(1, 256, device=device).index_add(0, places, x), torch.empty(4, device=device).isnan()]
    torch.use_deterministic_algorithms(False)
    return [torch.equal(*results[:2])], results


def float16(device):
    layers = [torch.nn.Linear(16, 16), torch.nn.Dropout(), torch.nn.LayerNorm(16), torch.nn.Linear(16, 1)]
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(8, 16, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    scaler, history = torch.amp.GradScaler(device, init_scale=2.0**20, growth_interval=3), []
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            out = model(x)
        scaler.scale(out.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((str(out.dtype), scaler.get_scale()))
    assert history[0] == ("torch.float16", 2.0**19)
    return history, list(model.parameters())


def attention(device):
    square, short, wide = (1, 2, 16, 32), (1, 2, 4, 32), (1, 2, 16, 64)
    mask = torch.ones(4, 16, device=device, dtype=torch.bool).tril()
    cases = [
        ([square] * 3, {"is_causal": True}),
        ([square] * 3, {"dropout_p": 0.25}),
        ([short, square, square], {"is_causal": True}),
        ([short, square, square], {"scale": 0.1, "attn_mask": mask}),
        ([short, (1, 2, 13, 32), (1, 2, 13, 32)], {"attn_mask": mask[:, :13].contiguous()}),
        ([(1, 2, 16, 320)] * 3, {}),
        ([square, square, wide], {}),
        ([(1, 4, 16, 32), square, square], {"enable_gqa": True}),
        ([(3, 2, 16, 32), square, square], {}),
        ([(1, 2, 16, 12)] * 3, {}),
    ]
    kinds = torch.nn.attention.SDPBackend
    firsts = [None, kinds.CUDNN_ATTENTION, kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION]
    kernels, results = [], []
    for first in firsts:
        for dtype in (torch.bfloat16, torch.float32):
            for shapes, options in cases:
                inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
                with sdpa_kernel([first, kinds.MATH], set_priority=True) if first else contextlib.nullcontext():
                    out = functional.scaled_dot_product_attention(*inputs, **options)
                kernels.append((out.grad_fn.name(), out.stride()))
                results += [out, *torch.autograd.grad(out.square().sum(), inputs)]
    x = torch.randn(16, 2, 64, device=device)
    results.append(torch.nn.MultiheadAttention(64, 2, 0.25, device=device)(x, x, x, need_weights=False)[0])
    return kernels, results


def run(name, device):
    torch.manual_seed(0)
    facts, tensors = globals()[name](device)
    return facts, [tensor.detach().cpu() for tensor in tensors]


class Plain(Actor):
    @endpoint
    def run(self, name, device):
        return run(name, device)


if __name__ == "__main__":
    name, device, gpus = sys.argv[1:]
    command = default_bootstrap_cmd().with_env({"CUDA_VISIBLE_DEVICES": gpus, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    plain, procs = (this_host().spawn_procs(bootstrap_command=command) for _ in range(2))
    expected = plain.spawn("plain", Plain).run.call_one(name, device).get()
    with procs.activate():
        actual = monarch.inspect(run(name, device))
    assert actual[0] == expected[0], [pair for pair in zip(actual[0], expected[0], strict=True) if pair[0] != pair[1]]
    tolerance = 0.02 if name == "attention" else 0  # Its backward kernels add in any order.
    torch.testing.assert_close(actual[1], expected[1], rtol=tolerance, atol=tolerance)
    print("same, and the script sees a GPU:", torch.cuda.is_available())
