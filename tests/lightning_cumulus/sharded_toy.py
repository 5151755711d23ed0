"""The toy script under Lightning's own strategies that shard a model. `config["sharding"]` says how."""

import json
import os
import sys

import lightning.pytorch as pl
import torch
import toy
from lightning.pytorch import strategies


class Meshed(toy.Model):
    """The body and the head stay plain tensors unless the whole is sharded, so that each rank trains its own."""

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate, parallel

        tensor_mesh, data_mesh = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
        if tensor_mesh.size() > 1:
            whole = {"input_layouts": Replicate(), "output_layouts": Replicate()}
            plan = {"0": parallel.ColwiseParallel(**whole), "1": parallel.RowwiseParallel(**whole)}
            parallel.parallelize_module(self.blocks, tensor_mesh, plan)
        if data_mesh.size() > 1:
            for block in self.blocks:
                fully_shard(block, mesh=data_mesh)

    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        for optimizer in [optimizers["optimizer"]] if self.automatic_optimization else optimizers:
            optimizer.param_groups[0]["foreach"] = False  # It cannot mix plain tensors with DTensors.
        return optimizers


def make_strategy(kind, **options):
    if kind == "fsdp":
        return strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, **options)
    if kind == "deepspeed":
        return strategies.DeepSpeedStrategy(logging_batch_size_per_gpu=toy.BATCH_SIZE, **options)
    return strategies.ModelParallelStrategy(**options)


def weights(trainer):
    if not isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        return toy.checksum(trainer.strategy.model.state_dict().values())
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(trainer.lightning_module.parameters())):
        return toy.checksum(trainer.lightning_module.state_dict().values())


if __name__ == "__main__":
    config = json.loads(sys.argv[1])
    config |= json.loads(os.environ.get("CHANGES", "{}"))  # Other arguments would mean another run.
    pl.seed_everything(7, verbose=False)
    settings = {**config, "trainer": {**config["trainer"], "strategy": make_strategy(**config["sharding"])}}
    trainer = toy.make_trainer(settings, [] if os.environ.get("STOCK") else None)
    trainer.fit((Meshed if config["sharding"]["kind"] == "mesh" else toy.Model)(config), toy.Data(config))
    toy.Witness().write(trainer, "end", trainer.global_step, weights(trainer))
