"""Tiny runs of Lightning and of Hugging Face's Trainer, for tests that train in this process."""

import lightning
import torch
import transformers
from torch import nn

from tests.support import torch_runs


class Model(lightning.LightningModule):
    def __init__(self, rate=0.1, **more):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.scores = nn.Linear(4, 1), {}

    def training_step(self, batch, number):
        self.log("loss", loss := (self.net(batch[0]) - batch[1]).square().mean())
        return loss

    def validation_step(self, batch, number):
        self.log("val_loss", score := self.net.weight.sum())
        self.scores[self.global_step] = score.item()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def fit(model, *callbacks, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 4, "enable_checkpointing": False, **quiet, **options}
    trainer, loader = lightning.Trainer(callbacks=list(callbacks), **options), batches()
    trainer.fit(model, loader, batches(), ckpt_path=resume)
    return trainer


def batches():
    return torch.utils.data.DataLoader(torch_runs.Noisy(), 8)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}


def trainer_of(*callbacks, **options):
    options = {"max_steps": 8, "save_strategy": "no", "disable_tqdm": True, **options}
    rows = [{"x": x, "labels": x.sum()[None]} for x in torch_runs.Noisy().x]
    arguments = transformers.TrainingArguments("out", use_cpu=True, **options)
    return transformers.Trainer(
        Regression(), arguments, None, rows, rows, callbacks=list(callbacks)
    )
