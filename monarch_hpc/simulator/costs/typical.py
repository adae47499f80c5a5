"""The ops of which most models are made, at several sizes, so that one calibration serves other programs too."""

from __future__ import annotations

import itertools

import torch
from torch.nn import functional

_ROWS_AND_WIDTHS = ((64, 64), (512, 256), (2048, 512), (2048, 4608))
_GPU_ROWS = 8  # Times as many.
_HEAD, _LENGTH = 64, 256


def _layers(x: torch.Tensor) -> list[torch.Tensor]:
    width, row = x.shape[1], x[0].detach().requires_grad_()
    weight = x.new_ones(min(width, 512), width, requires_grad=True)
    heads = x.view(-1, min(len(x), _LENGTH), width // _HEAD, _HEAD).transpose(1, 2)
    images, kernel = x.view(-1, 64, 8, 8), x.new_ones(64, 64, 3, 3, requires_grad=True)
    labels = x.new_zeros(len(x), dtype=torch.int64)
    return [
        *(act(x) for act in (functional.gelu, functional.silu, torch.relu, torch.tanh, torch.sigmoid, torch.exp)),
        *(x + x, x * x, x * 0.5, x / x, x**2, x**3, x.rsqrt(), torch.where(x > 0, x, 0), torch.cat([x, x], -1)),
        *(x.mean(-1), x.sum(0), x.softmax(-1), functional.dropout(x, 0.1), heads.contiguous()),
        functional.layer_norm(x, (width,), row, row),
        functional.cross_entropy(x, labels),
        functional.embedding(labels, x),
        functional.linear(x, weight),
        functional.linear(x, weight, weight[:, 0].detach().clone().requires_grad_()),
        heads @ heads.mT,
        *(functional.scaled_dot_product_attention(heads, heads, heads, is_causal=causal) for causal in (False, True)),
        functional.conv2d(images, kernel, padding=1),
        functional.batch_norm(images, None, None, training=True),
        functional.max_pool2d(images, 2),
    ]


def issue(device: str, dtypes: set[torch.dtype]) -> None:
    """Run them, forward and backward, on the active mesh."""
    for (rows, width), dtype in itertools.product(_ROWS_AND_WIDTHS, sorted(dtypes, key=str)):
        rows *= _GPU_ROWS if device == "cuda" else 1
        x = torch.ones(rows, width, dtype=dtype, device=device, requires_grad=True)
        outputs = _layers(x)
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        torch.optim.AdamW([x]).step()
