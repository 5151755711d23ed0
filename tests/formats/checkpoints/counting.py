"""The script that wrote the checkpoints beside it. Its weight ends as a number whose digits are the samples seen."""

import os
import signal
import sys

import lightning.pytorch as pl
import torch

from lightning_cumulus import CumulusCallback


class Counting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.digits = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def training_step(self, batch):
        if self.global_step + 1 == int(os.environ.get("STOP_AT", "0")):
            signal.raise_signal(signal.SIGTERM)
        return -(self.digits * (9 * self.digits.detach() + batch)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


if __name__ == "__main__":
    pl.seed_everything(0)
    options = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    if uri := os.environ.get("LOGGER_URI"):
        options["logger"] = pl.loggers.MLFlowLogger(tracking_uri=uri)
    trainer = pl.Trainer(strategy=sys.argv[1], callbacks=[CumulusCallback(checkpoint_dir=sys.argv[1])], **options)
    trainer.fit(Counting(), torch.utils.data.DataLoader(range(1, 9), shuffle=True))
