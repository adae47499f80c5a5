import os

import lightning
import mishaps
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def on_train_start(self):
        mishaps.begin(self.global_step)

    def training_step(self, batch, index):
        mishaps.before_step(self.global_step)
        return (self.layers(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


assert rank_zero_only.rank == int(os.environ["RANK"])  # Lightning has read it as it loaded.
lightning.seed_everything(0)
inputs = torch.randn(16 * mishaps.SAVE_EVERY, 8)
data, model = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=mishaps.STEPS // mishaps.SAVE_EVERY,
    callbacks=[ModelCheckpoint("checkpoints", save_last=True)],
    logger=False,
)
# With workers, Lightning shuffles the first epoch after a checkpoint as if it were epoch 0.
sampler = DistributedSampler(data, trainer.world_size, rank_zero_only.rank, shuffle=False)
trainer.fit(model, DataLoader(data, 4, sampler=sampler, num_workers=1), ckpt_path="last")
mishaps.finish((model.layers(inputs) - data.tensors[1]).square().mean().item())
