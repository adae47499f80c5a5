"""Functions of which torch reads an argument, such as lengths, straight from its memory. The script fetches that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from monarch_hpc import torch_internals
from monarch_hpc.tensor.base.active import locally
from monarch_hpc.tensor.engine.checks import refuse_inference_grad
from monarch_hpc.tensor.engine.shards import aliases_of
from monarch_hpc.tensor.values import local
from monarch_hpc.tensor.values.tensor import Tensor


def _fetched(value: Any, reader: str) -> Any:
    return local.download(value, f"an argument of {reader}()") if type(value) is Tensor else value


def _reading_second(function: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is Tensor and args[0].dtype is torch.int64:
        args = _fetched(args[0], function.__name__), *args[1:]
    return function(first, *args, **kwargs)


def _pack(function: Any, padded: Tensor, lengths: Any, batch_first: bool) -> Any:
    """Torch packs the numbers of the rows, and those pick the rows."""
    refuse_inference_grad("pack_padded_sequence", [padded])
    mesh_stream, lengths = aliases_of(padded).mesh_stream, _fetched(lengths, "pack_padded_sequence")
    with locally():
        rows, batch_sizes = function(
            torch.arange(padded.shape[:2].numel()).view(padded.shape[:2]), lengths, batch_first
        )
    return padded.flatten(0, 1)[local.upload(rows, mesh_stream)], local.upload(batch_sizes, mesh_stream)


def _pad(function: Any, data: Tensor, batch_sizes: Any, batch_first: bool, padding: Any, total_length: int) -> Any:
    mesh_stream, batch_sizes = aliases_of(data).mesh_stream, _fetched(batch_sizes, "pad_packed_sequence")
    with locally():
        rows, lengths = function(torch.arange(len(data)), batch_sizes, batch_first, -1, total_length)
    rows = local.upload(rows, mesh_stream)
    return torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])[rows], local.upload(lengths, mesh_stream)


HANDLERS: dict[Any, Callable[..., Any]] = {
    torch_internals.pack_padded: _pack,
    torch_internals.pad_packed: _pad,
    **dict.fromkeys(
        (torch.tensor_split, torch.Tensor.tensor_split, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
        _reading_second,
    ),
}
