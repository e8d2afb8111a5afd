"""Trains with Lightning and with Hugging Face's Trainer, by the recipes of docs/pytorch.md.

Under torchrun, each rank writes its losses to the given folder.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

import allfold.torch  # noqa: F401 - registers the back end
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy

FOLDER, BACKEND = sys.argv[1:]
WORDS, STEPS = 31, 8
TEXTS = [(first + 3 * torch.arange(9)) % WORDS for first in range(64)]


def new_model():
    # DDP must give every rank the weights of rank 0.
    torch.manual_seed(int(os.environ["RANK"]))
    sizes = {"vocab_size": WORDS, "n_positions": 9, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = new_model(), []

    def training_step(self, texts):
        loss = self.model(texts, labels=texts).loss
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def configure_optimizers(self):
        # Unlike Adam, this shows a gradient that has the wrong scale.
        return torch.optim.SGD(self.parameters(), lr=0.5)


def with_lightning():
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=BACKEND),
        accelerator="cpu",
        devices=2,
        max_steps=STEPS,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(TEXTS, 4))
    return module.losses


def with_trainer():
    arguments = transformers.TrainingArguments(
        FOLDER,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        disable_tqdm=True,
    )
    examples = [{"input_ids": text, "labels": text} for text in TEXTS]
    trainer = transformers.Trainer(new_model(), arguments, train_dataset=examples)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


# Lightning makes the default group, and the Trainer takes the one that it finds.
losses = {"Lightning": with_lightning(), "Trainer": with_trainer()}
assert dist.get_backend() == BACKEND
Path(FOLDER, f"{dist.get_rank()}.json").write_text(json.dumps(losses))
dist.destroy_process_group()
