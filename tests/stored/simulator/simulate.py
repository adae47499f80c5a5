import torch

import monarch_hpc as monarch
from monarch_hpc.simulator import Simulator, set_meta

summed = monarch.remote("torch.distributed.all_reduce", propagate="inspect")


def train_step(mesh):
    with mesh.activate():
        weight = torch.ones(64, 64, requires_grad=True)
        with set_meta("forward"):
            loss = (torch.tensor([[2.0] * 64]) @ weight).relu().sum()
        loss.backward()
        weight.grad.reduce_("gpu", "avg")
        summed(weight.grad, group=mesh.process_group("gpu"))
        side = monarch.Stream("side")
        borrowed, borrow = side.borrow(weight.grad)
        with side.activate():
            borrowed.t() * 2
        borrow.drop()
        moved = weight.grad.slice_mesh(gpu=0).to_mesh(mesh.slice(gpu=1))
        monarch.fetch_shard(moved).result()


if __name__ == "__main__":
    sim = Simulator(hosts=1, gpus=2, simulate_mode="everything", command_history_path="history.pkl")
    train_step(sim.mesh)
    sim.step()
    with monarch.local_mesh(gpus_per_host=2) as real:
        sim.calibrate(real, "calibration.json")
