"""A hand-written loop, bare or under Accelerate or Fabric, with random numbers everywhere."""

import json
import os
import random
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from witness import checksum, see

config = json.loads(sys.argv[1])
ACCUMULATED = config.get("accumulation", 1)
RANKS = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = config.get("device", "cpu")


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return config.get("rows", 10 * RANKS)

    def __getitem__(self, index):
        return torch.tensor([index / 10, random.random(), torch.rand(()), 1.0])


def make_loader(**options):
    workers = {"num_workers": config.get("workers", 0), "persistent_workers": config.get("persistent", False)}
    return DataLoader(Rows(), batch_size=2, **workers, **(options or {"shuffle": True}))


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def bare():
    model, loader = make_model(), make_loader()
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
        loader = make_loader(sampler=DistributedSampler(Rows()))
        if DEVICE == "cuda":
            torch.cuda.set_device(dist.get_rank())
    model.to(DEVICE)
    if config.get("sharded"):
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.device_mesh.init_device_mesh(DEVICE, (RANKS,)))
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    return loader, model, *make_optimizer(model), torch.Tensor.backward, nullcontext


def accelerated():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED), make_model()
    prepared = accelerator.prepare(make_loader(), model, *make_optimizer(model))
    return *prepared, accelerator.backward, accelerator.accumulate


def fabric():
    from lightning import Fabric

    fabric, model = Fabric(accelerator="cpu", devices=RANKS), make_model()
    fabric.launch()
    optimizer, scheduler = make_optimizer(model)
    model, optimizer = fabric.setup(model, optimizer)
    return fabric.setup_dataloaders(make_loader()), model, optimizer, scheduler, fabric.backward, nullcontext


def epochs(loader, *parts):
    if "STOCK" in os.environ:
        return ((epoch, loader) for epoch in range(3))
    from cumulus import CumulusJob

    return CumulusJob().epochs(3, loader, *parts, **config.get("cumulus", {}))


def train(seed):
    torch.manual_seed(seed)
    random.seed(seed + int(os.environ.get("RANK", 0)))
    loader, model, optimizer, scheduler, backward, accumulating = globals()[config.get("kind", "bare")]()
    seen, best = 0, float("inf")
    for epoch, batches in epochs(loader, model, optimizer, None if config.get("forgets") else scheduler):
        if isinstance(loader.sampler, DistributedSampler) and "kind" not in config:
            loader.sampler.set_epoch(epoch)
        model.train()
        total = 0.0
        for index, batch in enumerate(batches, 0 if config.get("from 0") else getattr(batches, "start", 0)):
            with accumulating(model):
                loss = model(batch.to(DEVICE)).square().mean()
                backward(loss)
                if accumulating is not nullcontext or (index + 1) % ACCUMULATED == 0 or index + 1 == len(batches):
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            seen += 1
            total += loss.item()
            see(f"batch {epoch} {index}", seen, loss.item())
        model.eval()
        with torch.no_grad():
            best = min(best, model(torch.rand(4, 4, device=DEVICE)).abs().sum().item())
        see(f"epoch {epoch}", total, best)
    see("weights", seen, best, checksum(model.state_dict().values()))


if __name__ == "__main__":
    for seed in config.get("seeds", [0]):
        train(seed)
