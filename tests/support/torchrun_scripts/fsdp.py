from pathlib import Path

import mishaps
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
inputs = torch.randn(mishaps.STEPS, dist.get_world_size(), 4, 8)
targets = inputs.sum(-1, keepdim=True).sin()
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


first = max((int(path.parent.name) for path in Path("checkpoints").glob("*/.metadata")), default=0)
if first:
    dcp.load(saved := state(), checkpoint_id=f"checkpoints/{first}")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
mishaps.begin(first)

for step in range(first, mishaps.STEPS):
    mishaps.before_step(step)
    (model(inputs[step, dist.get_rank()]) - targets[step, dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % mishaps.SAVE_EVERY == 0:
        dcp.save(state(), checkpoint_id=f"checkpoints/{step + 1}")
with torch.no_grad():
    mishaps.finish((model(inputs) - targets).square().mean())
dist.destroy_process_group()
