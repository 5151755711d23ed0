"""Lightning with shuffling and dropout, on as many ranks as the job has. The result is a digest of the weights."""

import hashlib
import os
import sys
import time
from pathlib import Path

import lightning
import torch
import witness  # type: ignore[import-not-found]  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cumulus import CumulusCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 2048), nn.Dropout(0.2), nn.Linear(2048, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        time.sleep(0.1)
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    lightning.seed_everything(int(sys.argv[1]))
    torch.set_num_threads(1)
    ranks, model = int(os.environ.get("WORLD_SIZE", 1)), Regression()
    trainer = lightning.Trainer(
        max_epochs=6,
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        callbacks=[CumulusCallback(every_n_steps=3)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    data = TensorDataset(torch.randn(128 * ranks, 16), torch.randn(128 * ranks, 1))
    trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True))
    if trainer.is_global_zero:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        Path("result.txt").write_text(hashlib.sha256(weights.tobytes()).hexdigest())
