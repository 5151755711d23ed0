"""The script that wrote the runs beside it. It slept until the job was cancelled, or without one until a SIGKILL."""

import time

import lightning.pytorch as pl
import torch

from lightning_cumulus import CumulusCallback


class Constant(pl.LightningModule):
    def __init__(self, score):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.log("score", self.hparams.score)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


if __name__ == "__main__":
    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "log_every_n_steps": 1}
    for score in (1.0, 2.0):
        pl.Trainer(max_epochs=1, callbacks=[CumulusCallback()], **options).fit(Constant(score), range(2))
    print("sleeping", flush=True)
    time.sleep(3600)
