"""A loop that survives eviction, with a learning-rate schedule and early stopping."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cumulus import CumulusJob

EPOCHS = 12
PATIENCE = 4

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
points = torch.randn(640, 2, device=device)
in_circle = (points.norm(dim=1) < 1.2).long()
order = torch.Generator()
batches = DataLoader(TensorDataset(points[:512], in_circle[:512]), batch_size=64, shuffle=True, generator=order)

model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

with CumulusJob() as job:
    if job.is_resumed:
        for name, part in parts.items():
            part.load_state_dict(job.checkpoint[name])
    best_loss = job.checkpoint.get("best_loss", float("inf"))
    best_epoch = job.checkpoint.get("best_epoch", 0)

    for epoch in range(job.start_epoch, EPOCHS):
        if epoch - best_epoch > PATIENCE:
            break
        order.manual_seed(epoch)  # A resumed run then sees the same batches as an unbroken one.
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        schedule.step()

        with torch.no_grad():
            loss = nn.functional.cross_entropy(model(points[512:]), in_circle[512:]).item()
        if loss < best_loss:
            best_loss, best_epoch = loss, epoch
            torch.save(model.state_dict(), "best.pt")  # The working folder survives eviction too.

        progress = {"epoch": epoch, "best_loss": best_loss, "best_epoch": best_epoch}
        job.state = progress | {name: part.state_dict() for name, part in parts.items()}
        print(f"epoch {epoch}: validation loss {loss:.6f}")

    job.complete()
