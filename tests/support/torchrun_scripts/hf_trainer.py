import os

import mishaps
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Mishaps(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        mishaps.begin(state.global_step)

    def on_step_begin(self, args, state, control, **_):
        mishaps.before_step(state.global_step)


set_seed(0)
tokens = torch.randint(32, (16 * mishaps.STEPS, 1)) + torch.arange(8)
config = LlamaConfig(vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    max_steps=mishaps.STEPS,
    save_steps=mishaps.SAVE_EVERY,
    per_device_train_batch_size=4,
    learning_rate=0.02,
    report_to=[],
)
assert arguments.world_size == int(os.environ["WORLD_SIZE"])
rows = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Mishaps()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("checkpoints") if os.path.isdir("checkpoints") else None)
mishaps.finish(model(tokens, labels=tokens).loss.item())
