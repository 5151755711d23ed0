"""A loop under Accelerate, with accumulation. `epochs` takes what `prepare` has returned."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

from cumulus import CumulusJob

set_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
loader = DataLoader(torch.randn(128, 16), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.1), nn.Linear(8, 16))
loader, model, optimizer = accelerator.prepare(loader, model, torch.optim.AdamW(model.parameters(), lr=0.02))

step = 0
for _epoch, batches in CumulusJob().epochs(3, loader, model, optimizer):
    for points in batches:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(points), points)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.print(f"step {step}: loss {loss.item():.6f}", flush=True)
            step += 1
accelerator.save_model(model, "autoencoder")
