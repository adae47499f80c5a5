"""A stream that waits for other ranks holds up no other stream of its worker."""

import threading
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from monarch_hpc.tensor.commands import Spec
from monarch_hpc.tensor.dispatch import waiting
from monarch_hpc.tensor.rewrites import attention_choice
from monarch_hpc.tensor.worker import nccl


def test_others_draw_and_choose_attention_kernels_while_an_nccl_group_waits_for_its_peers(monkeypatch):
    inputs = ((Spec.of(torch.empty(1, 1, 2, 8)), False),) * 3
    query = attention_choice.KernelQuery(inputs, 0.0, False, False, (attention_choice.MATH,), False, (False,))
    choices = []

    def other_stream():
        with waiting._generator(None):
            choices.append(attention_choice._answer(query).kernel)

    def connect(*args):
        thread = threading.Thread(target=other_stream, daemon=True)
        thread.start()
        thread.join(30)
        return list(choices)

    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(side_effect=connect), raising=False)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 27, 0))
    assert nccl.new_backend(dist.HashStore(), 0, 2, timedelta(seconds=1)) == [attention_choice.MATH]
