"""A proc that has inherited torch skips only torch's own teardown."""

import atexit
import ctypes
import sys

import pytest
import torch
from kit import Probe, note, notes, procs

pytestmark = [pytest.mark.leak_check, pytest.mark.preload_torch]


def test_hooks_finalizers_stores_and_c_files_all_end_as_usual(tmp_path):
    def leave_things_open():
        class Mortal:
            def __del__(self, open=open, path=str(tmp_path / "notes")):
                with open(path, "a") as file:
                    file.write(f"finalized {self.tensor.sum().item()}\n")

        sys.modules["json"].mortal = mortal = Mortal()
        mortal.tensor = torch.ones(3)
        atexit.register(note, tmp_path / "notes", "hook")
        torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(bytes(tmp_path / "c"), b"w")))
        return (tmp_path / "store").exists()

    place = procs()
    assert place.spawn("probe", Probe).run.call_one(leave_things_open).get()
    place.stop().get()
    assert notes(tmp_path / "notes") == ["hook", "finalized 3.0"]
    assert ((tmp_path / "c").read_text(), (tmp_path / "store").exists()) == ("from C", False)
