"""The names that stored files have for modules of the engine that are now in its folders.

A remote function is a pickle, which names the modules of our functions and classes that it uses. Histories hold such
pickles, and the keys of a calibration file hold their checksums.
"""

from __future__ import annotations

import functools
import io
import pickle
import pickletools
import struct
from collections.abc import Mapping

import torch

_FOLDERS = {
    "api": ("gradients", "mesh", "opaque", "remote", "streams", "surroundings"),
    "compile": ("compiling", "recording"),
    "dispatch": ("activation", "waiting"),
    "rewrites": ("indexing",),
    "values": ("generators", "local", "movement", "tensor"),
}
_FRAME = struct.Struct("<Q")  # The length of one, in a pickle.
_PACKAGE = "monarch_hpc.tensor"
_CURRENT = {f"{_PACKAGE}.{name}": f"{_PACKAGE}.{folder}.{name}" for folder in _FOLDERS for name in _FOLDERS[folder]}
_STORED = {current: stored for stored, current in _CURRENT.items()}
_FIRST_RELEASE = {f"{_PACKAGE}.dispatch": __name__}


def _from_bytes(dtype: torch.dtype, size: tuple[int, ...], data: bytearray) -> torch.Tensor:
    """In the histories of the first release, `torch.tensor` is a call of this."""
    return torch.frombuffer(data, dtype=dtype).view(size).clone() if data else torch.empty(size, dtype=dtype)


def first_upload(dtype: torch.dtype, size: tuple[int, ...]) -> bytes:
    """Return the payload of `torch.tensor` as the first release made it, from which its calibrations have a key."""
    return _renamed(pickle.dumps((_from_bytes, (dtype, size), {}), 5), {__name__: f"{_PACKAGE}.dispatch"})


def for_loading(payload: bytes) -> bytes:
    """Return a payload of any release with the modules under their current names."""
    return _renamed(payload, _CURRENT | _FIRST_RELEASE)


@functools.lru_cache(256)
def for_checksum(payload: bytes) -> bytes:
    """Return a payload with the names that the keys of calibration files were made from."""
    return _renamed(payload, _STORED)


def _renamed(payload: bytes, names: Mapping[str, str]) -> bytes:
    """Replace strings in a pickle, and correct the length of the frame around each."""
    edited, file, frame = bytearray(payload), io.BytesIO(payload), 0
    file.seek(payload.index(pickle.PROTO))  # A pickle of definitions may go first, behind a letter.
    while file.tell() < len(payload):
        for opcode, value, start in pickletools.genops(file):
            at = (start or 0) + len(edited) - len(payload) + 1  # Where its argument begins.
            if opcode.name == "FRAME":
                frame = at
            elif opcode.name == "SHORT_BINUNICODE" and value in names:
                old, new = edited[at], names[str(value)].encode()
                edited[at : at + 1 + old] = bytes([len(new)]) + new
                _FRAME.pack_into(edited, frame, _FRAME.unpack_from(edited, frame)[0] + len(new) - old)
    return bytes(edited)
