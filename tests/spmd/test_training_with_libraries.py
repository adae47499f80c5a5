"""Scripts for other libraries train inside actors, and a fresh plain Python loads what they save."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.libraries

DATA = """
import os, sys
from dataclasses import dataclass
from typing import NamedTuple
import torch
from torch.utils.data import DataLoader, Dataset
from monarch_hpc.actor import Actor, current_rank, endpoint, this_host

SLOPE = 3.0

class Sample(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor

class Line(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        assert torch.utils.data.get_worker_info(), "this must run in a worker"
        x = torch.tensor([index / 32 - 1])
        return Sample(x, SLOPE * x)
"""

LIGHTNING = """
import lightning as L
from monarch_hpc.spmd import setup_torch_elastic_env

@dataclass
class Settings:
    lr: float

class Model(L.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        return (self.layer(batch.x) - batch.y).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.settings.lr)

class Counter(L.Callback):
    epochs = 0
    def on_train_epoch_end(self, trainer, model):
        Counter.epochs += 1

class Runner(Actor):
    @endpoint
    def fit(self, settings):
        trainer = L.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", callbacks=[Counter()])
        loader = DataLoader(Line(), batch_size=2, num_workers=1, multiprocessing_context=sys.argv[1])
        trainer.fit(Model(settings), loader)
        trainer.save_checkpoint("model.ckpt")
        return Counter.epochs

if __name__ == "__main__" and sys.argv[1] == "load":
    model = Model.load_from_checkpoint("model.ckpt", weights_only=False)
    assert model.hparams.settings == Settings(0.4)
    print(model.layer.weight.item())
elif __name__ == "__main__":
    procs = this_host().spawn_procs({"gpus": 2})
    setup_torch_elastic_env(procs)
    assert procs.spawn("runners", Runner).fit.call(Settings(0.4)).get().values() == [2, 2]
"""

HUGGING_FACE = """
from transformers import HfArgumentParser, PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments

@dataclass
class Options:
    method: str
    rate: float = 0.1

@dataclass
class Arguments(TrainingArguments):
    note: str = "mine"

class Config(PretrainedConfig):
    model_type = "line"

    def __init__(self, width=1, **rest):
        self.width = width
        super().__init__(**rest)

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(config.width, 1)
        self.post_init()

    def forward(self, x, labels):
        return {"loss": (self.layer(x) - labels).square().mean()}

def collate(samples):
    return {"x": torch.stack([one.x for one in samples]), "labels": torch.stack([one.y for one in samples])}

class Runner(Actor):
    @endpoint
    def train(self):
        (options,) = HfArgumentParser(Options).parse_args_into_dataclasses()
        torch.multiprocessing.set_start_method(options.method, force=True)
        arguments = Arguments(
            "out", learning_rate=options.rate, optim="sgd", max_grad_norm=0, num_train_epochs=2, use_cpu=True,
            per_device_train_batch_size=2, dataloader_num_workers=1, report_to=[], remove_unused_columns=False,
        )
        trainer = Trainer(Model(Config()), arguments, collate, Line())
        trainer.train()
        trainer.save_model("model")

if __name__ == "__main__" and sys.argv[-1] == "load":
    assert torch.load("model/training_args.bin", weights_only=False).note == "mine"
    print(Model.from_pretrained("model").layer.weight.item())
elif __name__ == "__main__":
    this_host().spawn_procs().spawn("runner", Runner).train.broadcast()
"""

HYDRA = """
import enum, logging, hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from typing import Any

log = logging.getLogger(__name__)

class Loss(enum.Enum):
    SQUARE = 2

@dataclass
class Schema:
    method: str
    model: Any
    lr: float = 0.1
    loss: Loss = Loss.SQUARE

ConfigStore.instance().store("schema", Schema)

class Net(torch.nn.Linear):  # Only the YAML file names this.
    def __init__(self, width):
        super().__init__(width, 1)

class Runner(Actor):
    @endpoint
    def train(self, cfg):
        model = hydra.utils.instantiate(cfg.model)
        optimizer = torch.optim.SGD(model.parameters(), cfg.lr)
        for x, y in DataLoader(Line(), shuffle=True, num_workers=1, multiprocessing_context=cfg.method):
            optimizer.zero_grad()
            (model(x) - y).pow(cfg.loss.value).mean().backward()
            optimizer.step()
        log.info("saving")
        torch.save({"model": model, "schema": OmegaConf.to_object(cfg)}, "model.pt")

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(cfg):
    this_host().spawn_procs().spawn("runner", Runner).train.call_one(cfg).get()

if __name__ == "__main__" and sys.argv[1] == "load":
    saved = torch.load("results/model.pt", weights_only=False)
    assert (type(saved["model"]), saved["schema"].lr, saved["schema"].loss) == (Net, 0.25, Loss.SQUARE)
    print(saved["model"].weight.item())
elif __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        pytest.param(LIGHTNING, "{}", id="lightning"),
        pytest.param(HUGGING_FACE, "--method {} --rate 0.4", id="hugging_face"),
        pytest.param(HYDRA, "method={} lr=0.25 hydra.run.dir=results hydra.job.chdir=true", id="hydra"),
    ],
)
def test_it_trains_saves_and_loads(sh, program, arguments, method):
    sh.write("train.py", DATA + textwrap.dedent(program))
    sh.write("config.yaml", "defaults: [schema, _self_]\nmodel: {_target_: __main__.Net, width: 1}")
    sh.run(sys.executable, "train.py", *arguments.format(method).split(), HF_HUB_OFFLINE=1)
    slope = float(sh.run(sys.executable, "train.py", "load", HF_HUB_OFFLINE=1).stdout.splitlines()[-1])
    assert slope == pytest.approx(3, abs=0.05)
