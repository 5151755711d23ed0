"""plain_loop.py plain|scaler|ddp|gloo|fsdp1|fsdp2"""

import sys

import mlp
import torch
import torch.distributed as dist

kind = sys.argv[1]
network = mlp.network()
if kind not in ("plain", "scaler"):
    dist.init_process_group("gloo" if kind == "gloo" else "nccl")
    sizes = [None] * dist.get_world_size()
    dist.all_gather_object(sizes, {"batch": mlp.BATCH_SIZE})
    assert sizes == [{"batch": mlp.BATCH_SIZE}] * len(sizes)
    dist.barrier()
if kind == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    network = FullyShardedDataParallel(network, auto_wrap_policy=wrap.ModuleWrapPolicy({torch.nn.Linear}), device_id=0)
elif kind == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for module in (*network, network):
        fully_shard(module)
elif kind in ("ddp", "gloo"):
    network = torch.nn.parallel.DistributedDataParallel(network.cuda())
else:
    network.cuda()
optimizer = torch.optim.AdamW(network.parameters())
scaler = torch.amp.GradScaler(enabled=kind == "scaler")
for batch in mlp.loader():
    with torch.autocast("cuda", enabled=kind == "scaler"):
        loss = network(batch.cuda()).square().mean()
    assert torch.isfinite(loss)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
