"""The bytes of a tensor or memoryview, wherever they live."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from monarch_hpc.extension.encoding import memory_at


class Span(NamedTuple):
    """Memory as a network adapter needs to know it."""

    address: int
    size: int
    device: int
    kind: str  # "DRAM" or "VRAM".


class Region:
    """Keeps its memory alive. `reading` and `writing` stage a GPU's memory through the host."""

    def __init__(self, data: Any, to_write: bool = False) -> None:
        torch = sys.modules.get("torch")
        self._tensor = self._view = None
        if isinstance(data, memoryview) and data.ndim == 1 and data.c_contiguous:
            self.size, self.read_only = data.nbytes, data.readonly
            self._view = data.cast("B") if self.size else data
        elif torch and isinstance(data, torch.Tensor) and _is_flat(torch, data):
            self.size, self.read_only = data.nbytes, False
            self._tensor = data.detach()
        else:
            shape = f" of shape {tuple(data.shape)}" if hasattr(data, "shape") else ""
            raise ValueError(
                f"RDMA needs a 1-d contiguous tensor or memoryview, not this {type(data).__name__}{shape}. "
                "Pass tensor.view(-1), or memoryview(data)."
            )
        if not self.size:
            raise ValueError("RDMA cannot use memory of size 0.")
        if to_write and self.read_only:
            raise ValueError("This memory is read-only. Use a bytearray or a tensor.")

    def overlaps(self, size: int, other: Region, other_size: int) -> bool:
        """Say whether the first bytes of this writable region and those of another share any."""
        if other.read_only:
            return False
        first, second = self._address(), other._address()
        return first < second + other_size and second < first + size

    def host_address(self) -> int | None:
        is_on_gpu = self._tensor is not None and not self._tensor.is_cpu
        return None if is_on_gpu or self.read_only else self._address()

    def span(self, size: int) -> Span:
        """Return the first bytes, once no GPU has work queued on them."""
        if self._view is not None:
            import numpy  # Unlike ctypes, it gives the address of memory that is read-only.

            return Span(numpy.frombuffer(self._view, "u1").ctypes.data, size, 0, "DRAM")
        first = self._settled_bytes(0, size)
        return Span(first.data_ptr(), size, first.device.index or 0, "DRAM" if first.is_cpu else "VRAM")

    def _address(self) -> int:
        if self._tensor is not None:
            return self._tensor.data_ptr()
        return ctypes.addressof(ctypes.c_char.from_buffer(self._view))  # type: ignore[arg-type]

    def reading(self, start: int, end: int) -> memoryview:
        if self._view is not None:
            return self._view[start:end]
        return _memory_of(self._settled_bytes(start, end).cpu())

    @contextmanager
    def writing(self, start: int, end: int) -> Iterator[memoryview]:
        if self._tensor is None or self._tensor.is_cpu:
            yield self.reading(start, end)
        else:
            target = self._settled_bytes(start, end)
            staged = target.new_empty(end - start, device="cpu")
            yield _memory_of(staged)
            target.copy_(staged)

    def _settled_bytes(self, start: int, end: int) -> Any:
        """Any stream may have work queued on this memory, and a copy waits only for its own."""
        tensor: Any = self._tensor
        torch = sys.modules["torch"]
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)
        return tensor.as_strided(tensor.shape, (1,)).view(torch.uint8)[start:end]


def _is_flat(torch: Any, tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.dim() == 1 and tensor.is_contiguous() and not (tensor.is_meta or tensor.is_conj())


def _memory_of(tensor: Any) -> memoryview:
    return memory_at(tensor.data_ptr(), tensor.nbytes, tensor)
