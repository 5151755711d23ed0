"""`CumulusShardedStrategy`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.distributed.device_mesh import init_device_mesh

from cumulus.errors import InputError
from cumulus.training.agreement import Ranks
from cumulus.training.saving import shards
from cumulus.training.saving.layouts import Sharded
from lightning_cumulus.strategies.ddp import CumulusStrategy


class _Root(torch.nn.Module):
    """FSDP gathers parameters in `forward`. Lightning sends each step through a wrapper's, as it does for DDP."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)


class CumulusShardedStrategy(CumulusStrategy):
    """FSDP2: each rank holds a share of the parameters, gradients and optimizer state. Also "cumulus_sharded".

    Each element of the outermost `ModuleList`s, such as a transformer's blocks, is gathered on its own. A module that
    applies `fully_shard` itself in `configure_model` is left as it is. A run resumes on any number of ranks.

    Args:
        timeout: For collectives, as a timedelta or in seconds.
        process_group_backend: By default NCCL on GPUs, and gloo elsewhere.
    """

    def __init__(self, *, timeout: Any = None, process_group_backend: str | None = None) -> None:
        super().__init__(timeout=timeout, process_group_backend=process_group_backend)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def checkpoint_layout(self, ranks: Ranks) -> Sharded:
        return Sharded(ranks, self.lightning_module)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        assert self.lightning_module is not None
        module = self.lightning_module
        self.accelerator.setup(trainer)
        if not any(map(shards.is_sharded, module.parameters())):
            if self._layer_sync is not None:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            # Not an attribute that torch sees, or the module would contain itself.
            vars(module)["_cumulus_root"] = self._shard(module)
        self.model = vars(module).get("_cumulus_root", module)
        module.to(self.root_device)  # Through a wrapper, `module.device` would not learn of the move.
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        # Moving shards to the CPU, as the other strategies do with their weights, would part them from their mesh.
        assert self.accelerator is not None
        assert self.cluster_environment is not None
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: "str | os.PathLike[str]", storage_options: Any = None
    ) -> None:
        """`ModelCheckpoint` and `trainer.save_checkpoint` get one ordinary file."""
        whole = shards.gathered(checkpoint, keep=self.is_global_zero)
        super().save_checkpoint(whole, os.fspath(filepath), storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        shards.load_weights(self.lightning_module, checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        shards.load_optimizers(self.optimizers, checkpoint["optimizer_states"])

    def _shard(self, module: torch.nn.Module) -> torch.nn.Module:
        try:
            from torch.distributed.fsdp import fully_shard
        except ImportError:
            raise InputError("torch", torch.__version__, "has no public FSDP2", "Install torch 2.6 or later.") from None
        mesh, root = init_device_mesh(self.root_device.type, (self.world_size,)), _Root(module)
        for unit in (*_blocks(module), root):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        return root


def _blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
    blocks = []
    for child in module.children():
        is_block = isinstance(module, torch.nn.ModuleList) and not isinstance(child, containers)
        blocks += [child] if is_block and next(child.parameters(), None) is not None else _blocks(child)
    return blocks
