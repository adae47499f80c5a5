import asyncio
import os
import sys

import pytest
import torch
from kit import AsyncProbe, procs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_a_script_trains_on_the_gpu_in_an_actor(sh):
    script = sh.script("""
        import torch
        from monarch_hpc.actor import this_host

        torch.backends.cuda.matmul.allow_tf32 = True

        class Ones(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.ones(2)

        def train():
            model = torch.nn.Linear(2, 1, bias=False, device="cuda")
            options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": "spawn"}
            for batch in torch.utils.data.DataLoader(Ones(), 2, **options):
                model(batch.cuda()).sum().backward()
            return model.weight, torch.backends.cuda.matmul.allow_tf32

        ((weight, is_tf32),) = ask(this_host(), train)
        print(weight.device, weight.grad.tolist(), is_tf32, torch.cuda.is_initialized())
    """)
    assert sh.run(sys.executable, script).stdout == "cpu [[4.0, 4.0]] True False\n"


def test_each_proc_uses_its_own_gpu_and_can_still_fork():
    async def use():
        had_started = torch.cuda.is_initialized()
        torch.manual_seed(0)
        made = [await asyncio.to_thread(torch.ones, 1, device="cuda"), torch.ones(1, device="cuda")]
        batches = torch.utils.data.DataLoader(range(4), 2, num_workers=1, pin_memory=True, timeout=60)
        made += [batch.cuda() for batch in batches]
        contexts = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
        return had_started, {one.device.index for one in made}, contexts, os.environ.get("CUDA_VISIBLE_DEVICES")

    place, visible = procs(gpus=2), os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = place.spawn("probe", AsyncProbe).run.call(use).get().values()
    place.stop().get()
    assert seen == [(False, {index}, [index], visible) for index in (0, 1 % torch.cuda.device_count())]
