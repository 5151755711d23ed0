"""Trains a small model and writes its weights. Usage: STRATEGY NODES RESULT [PAUSE_AT_STEP]."""

import os
import signal
import sys
from pathlib import Path

import lightning
import torch

from lightning_cumulus import CumulusCallback, CumulusStrategy

strategy, nodes, result, *pause = sys.argv[1:]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        print("step", self.global_step, "rank", self.global_rank, "of", self.trainer.world_size, flush=True)
        if [str(self.global_step)] == pause:
            wait_for_signal()
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def wait_for_signal():
    """Then hand it to whoever was listening."""
    seen = []
    listener = signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
    print("paused on", os.environ["SLURMD_NODENAME"], flush=True)
    while not seen:
        signal.sigtimedwait([], 0.05)
    signal.signal(signal.SIGTERM, listener)
    signal.raise_signal(signal.SIGTERM)


lightning.seed_everything(7)
data = torch.utils.data.TensorDataset(torch.randn(48, 4), torch.randn(48, 1))
model = Model()
if strategy == "cumulus":
    options = {"strategy": CumulusStrategy()}
else:
    options = {"strategy": strategy, "num_nodes": int(nodes), "callbacks": [CumulusCallback()]}
quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **options, **quiet)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4, shuffle=True))
if trainer.is_global_zero:
    Path(result).write_text(repr(torch.nn.utils.parameters_to_vector(model.parameters()).tolist()))
