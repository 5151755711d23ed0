"""Data-parallel regression. Cumulus starts this once for each GPU, with the variables that torchrun would set."""

import os

import torch
from torch import distributed, nn

from cumulus import CumulusJob

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if on_gpu else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

model = nn.Linear(4, 1).to(device)
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

with CumulusJob() as job:
    if job.is_resumed:  # Every rank loads what rank 0 saved.
        model.load_state_dict(job.checkpoint["weights"])
        optimizer.load_state_dict(job.checkpoint["momentum"])
    for epoch in range(job.start_epoch, 20):
        torch.manual_seed(epoch * ranks + rank)
        x = torch.randn(64, 4, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(parallel(x), x.sum(dim=1, keepdim=True)).backward()
        optimizer.step()
        if rank == 0:
            job.state = {"epoch": epoch, "weights": model.state_dict(), "momentum": optimizer.state_dict()}

print(f"rank {rank} of {ranks}: mean weight {model.weight.mean().item():.6f}")
distributed.destroy_process_group()
