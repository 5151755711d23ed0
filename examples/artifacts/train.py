"""Keeps metrics and weights as artifacts while an autoencoder trains. `cumulus tail` mirrors them as they appear."""

import torch
from torch import nn

from cumulus import CumulusJob

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
samples = torch.randn(256, 2, device=device) @ torch.randn(2, 8, device=device)
model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8)).to(device)

with CumulusJob() as job:
    if job.is_resumed:
        model.load_state_dict(job.checkpoint["weights"])
    for epoch in range(job.start_epoch, 4):
        for batch in samples.split(16):
            model.zero_grad()
            error = nn.functional.mse_loss(model(batch), batch)
            error.backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad

        job.artifacts.upload_metrics({"reconstruction_error": error.item()}, f"scores/{epoch}")
        if epoch % 2:
            job.artifacts.upload_model(model.state_dict(), f"snapshots/{epoch}")
        job.state = {"epoch": epoch, "weights": model.state_dict()}

    job.artifacts.upload_model(model[0].state_dict(), "encoder")
