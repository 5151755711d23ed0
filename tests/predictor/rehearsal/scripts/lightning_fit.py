"""lightning_fit.py STRATEGY, on all GPUs that it finds."""

import sys

import lightning
import mlp
import torch
from lightning.pytorch.strategies import FSDPStrategy


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp.network()

    def training_step(self, batch):
        loss = self.network(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.network(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    strategy, callbacks = sys.argv[1], []
    if strategy.startswith("cumulus"):
        from lightning_cumulus import CumulusCallback

        callbacks.append(CumulusCallback(every_n_steps=1))
    if strategy == "fsdp":
        strategy = FSDPStrategy(auto_wrap_policy={torch.nn.Linear})
    lightning.Trainer(strategy=strategy, callbacks=callbacks, max_epochs=9).fit(Model(), mlp.loader(), mlp.loader())
