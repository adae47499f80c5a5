"""Makes a worker keep its CUDA tensors on the CPU, so that a script with no GPU can check their values."""

import contextlib

import torch
from tensors.tools import on_ranks
from torch.nn.attention import SDPBackend

import monarch_hpc as monarch
from monarch_hpc import torch_internals
from monarch_hpc.tensor import commands

questions = []  # The shape of the query, each time that torch is asked for an attention kernel.
kernels = []  # The fused ones that have run.
_library = torch.library.Library("aten", "IMPL")


def _fused(name, count):
    def kernel(query, key, value, *args, scale=None):
        mask, _, dropout_p, is_causal = [*([None, None] if name == "flash" else []), *args, 0.0, False][:4]
        assert name != "flash" or query.shape[-1] % 8 == 0
        assert name != "efficient" or mask is None or (mask.dim() == 4 and mask.stride(2) % 8 == 0)
        kernels.append((name, None if mask is None else mask.min().item()))
        plain = torch.ops.aten._scaled_dot_product_attention_math
        out = plain(query, key, value, mask, dropout_p, bool(is_causal), scale=scale)[0]
        return out, *[0 if count > 4 and index in (4, 5) else torch.zeros(0) for index in range(1, count)]

    _library.impl(f"_scaled_dot_product_{name}_attention", kernel, "CPU")


def to_have_a_gpu():
    fill, zeros = commands.fill_both, commands.Spec.zeros

    def on_cpu(*given):
        args, kwargs = fill(*given)
        args = [torch.device("cpu") if isinstance(arg, torch.device) else arg for arg in args]
        return args, {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs

    commands.fill_both, commands.Spec.zeros, torch.cuda.init = on_cpu, lambda spec, *_: zeros(spec, "cpu"), int
    for name, count in {"flash": 9, "efficient": 4, "cudnn": 9}.items():
        _fused(name, count)


@contextlib.contextmanager
def engine(gpus):
    with monarch.local_mesh(gpus_per_host=gpus) as mesh:
        with mesh.activate():
            on_ranks(to_have_a_gpu)
        yield mesh


def to_have_kernels(*names):
    """Stand in for torch's choice: the first of these that is allowed, in the user's order if there is one."""

    def choice(query, *_, **options):
        order = torch._C._get_sdp_priority_order()
        ours = [int(getattr(SDPBackend, name)) for name in names]
        ours = ours if order[:4] == [1, 2, 0, 3] else sorted(ours, key=order.index)
        allowed = list(map(int, torch.nn.attention._cur_sdpa_kernel_backends()))
        if allowed == [int(SDPBackend.MATH)]:
            return allowed[0]
        questions.append(tuple(query.shape))
        if not (found := [kernel for kernel in ours if kernel in allowed]):
            raise RuntimeError("No available kernel.")
        return found[0]

    torch_internals.attention_choice, questions[:], kernels[:] = choice, [], []
