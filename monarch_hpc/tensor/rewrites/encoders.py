"""The zeros that `nn.TransformerEncoder` gives padding in inference, with nested tensors that a mesh lacks."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from monarch_hpc.tensor.base.patches import Changes, wrapping
from monarch_hpc.tensor.values.tensor import Tensor


def _would_nest(encoder: Any, src: Any) -> bool:
    first = encoder.layers[0]
    if not (getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()):
        return False
    needs_grad = torch.is_grad_enabled() and any(one.requires_grad for one in (src, *first.parameters()))
    return src.dim() == 3 and not (first.training or needs_grad or torch.is_autocast_enabled())


def _zeroing(forward: Any) -> Any:
    @functools.wraps(forward)
    def zeroed(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
        if type(src) is not Tensor or mask is not None or src_key_padding_mask is None or not _would_nest(self, src):
            return forward(self, src, mask, src_key_padding_mask, is_causal)
        padded = src_key_padding_mask.bool()
        is_at_the_end = (padded[:, 1:] >= padded[:, :-1]).all()
        layers = copy.copy(self)
        vars(layers).update(norm=None, use_nested_tensor=False)
        out = forward(layers, src, mask, src_key_padding_mask, is_causal)
        out = out.masked_fill((padded & is_at_the_end).unsqueeze(-1), 0)
        return out if self.norm is None else self.norm(out)

    return zeroed


CHANGES = Changes(while_active=[wrapping(torch.nn.TransformerEncoder, "forward", _zeroing)])
