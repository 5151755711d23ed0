"""A hand-written loop. The import and the outer `for` are all that an exact resume takes."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from cumulus import CumulusJob

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
loader = DataLoader(torch.linspace(-3, 3, 128).unsqueeze(1), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

step = 0
for _epoch, batches in CumulusJob().epochs(4, loader, model, optimizer, scheduler):
    for angles in batches:
        loss = nn.functional.mse_loss(model(angles.to(device)), angles.sin().to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.6f}", flush=True)
        step += 1
    scheduler.step()
torch.save(model.state_dict(), "sine.pt")
