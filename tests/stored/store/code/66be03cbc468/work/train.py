import socket

from monarch_hpc import job
from monarch_hpc.actor import Actor, current_rank, endpoint


class Trainer(Actor):
    @endpoint
    def step(self):
        print(f"rank {current_rank().rank} has stepped", flush=True)
        return socket.gethostname()


trainers = job.connect().trainers.spawn_procs(name="workers").spawn("trainers", Trainer)
print("trained on", *trainers.step.call().get().values())
