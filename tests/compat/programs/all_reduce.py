import os

import torch
import torch.distributed as dist

from monarch.actor import Actor, endpoint, this_host
from monarch.spmd import setup_torch_elastic_env


class Rank(Actor):
    @endpoint
    def total(self, tensor):
        dist.init_process_group("gloo")
        tensor = tensor * (dist.get_rank() + 1)
        dist.all_reduce(tensor)
        dist.destroy_process_group()
        return tensor, [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK")]


procs = this_host().spawn_procs(per_host={"gpus": 2})
setup_torch_elastic_env(procs)
print(list(procs.spawn("ranks", Rank).total.call(torch.arange(3)).get().values()))
