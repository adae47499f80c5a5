import os
import signal

import mishaps
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(16 * mishaps.STEPS, 8)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)))
optimizer, first = torch.optim.AdamW(model.parameters(), lr=0.02), 0
if os.path.exists("checkpoint.pt"):
    first, weights, moments = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
mishaps.begin(first)

warned = torch.zeros(1)
signal.signal(signal.SIGTERM, lambda *_: warned.fill_(1))
size = 16 // dist.get_world_size()
indices = list(DistributedSampler(data))[first * size :]
for step, (x, y) in enumerate(DataLoader(data, size, sampler=indices, num_workers=1), first):
    mishaps.before_step(step, warned.item)
    (model(x) - y).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(must_stop := warned.clone())
    if (must_stop or (step + 1) % mishaps.SAVE_EVERY == 0) and dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "checkpoint.new")
        os.replace("checkpoint.new", "checkpoint.pt")
    if must_stop:
        break
else:
    mishaps.finish((model.module(inputs) - data.tensors[1]).square().mean().item())
dist.destroy_process_group()
