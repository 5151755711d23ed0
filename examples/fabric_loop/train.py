"""A loop under Lightning Fabric. `epochs` takes what `setup` has returned."""

import torch
from lightning import Fabric
from torch import nn
from torch.utils.data import DataLoader

from cumulus import CumulusJob

fabric = Fabric()
fabric.launch()
fabric.seed_everything(0)
loader = fabric.setup_dataloaders(DataLoader(torch.randn(128, 2), batch_size=32, shuffle=True))
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.05))

step = 0
for _epoch, batches in CumulusJob().epochs(4, loader, model, optimizer):
    for points in batches:
        loss = nn.functional.cross_entropy(model(points), (points.norm(dim=1) > 1).long())
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        fabric.print(f"step {step}: loss {loss.item():.6f}", flush=True)
        step += 1
fabric.save("circle.ckpt", {"model": model})
