"""`CumulusStrategy`."""

from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from cumulus.errors import InputError, suggest
from lightning_cumulus.callback import CumulusCallback
from lightning_cumulus.checkpoints.io import CumulusCheckpointIO
from lightning_cumulus.strategies.environment import cluster_environment, external_launch

_COMPRESSED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class CumulusStrategy(DDPStrategy):
    """DDP that brings `CumulusCallback` and `CumulusCheckpointIO` with it. Also `strategy="cumulus"`.

    In a Cumulus job, under torchrun or under srun it takes `devices` and `num_nodes` from the launcher. Elsewhere it
    starts the ranks itself. To set the callback's options, pass one to the trainer as usual.

    Args:
        compress_gradients: Send gradients between ranks in this 16-bit type.
        timeout: For collectives, as a timedelta or in seconds.
        **kwargs: Those of `DDPStrategy` and `DistributedDataParallel`, such as `find_unused_parameters`.
    """

    def __init__(
        self,
        *,
        compress_gradients: Literal["fp16", "bf16"] | None = None,
        timeout: timedelta | float | None = None,
        **kwargs: Any,
    ) -> None:
        if compress_gradients is not None and compress_gradients not in _COMPRESSED_TYPES:
            fix = suggest(compress_gradients, _COMPRESSED_TYPES)
            raise InputError("compress_gradients", compress_gradients, "is not known", fix)
        if compress_gradients is not None and kwargs.get("ddp_comm_hook") is not None:
            raise InputError("compress_gradients", compress_gradients, "conflicts with ddp_comm_hook", "Give only one.")
        if timeout is not None:
            kwargs["timeout"] = _duration(timeout)
        if (environment := cluster_environment()) is not None:
            kwargs.setdefault("cluster_environment", environment)
        super().__init__(**kwargs)
        self._compress_gradients = compress_gradients

    def default_callback(self) -> CumulusCallback:
        """Added to a trainer that has none."""
        return CumulusCallback()

    def set_world_ranks(self) -> None:
        # This is the first call after the trainer has handed over its devices and plugins.
        if (launch := external_launch()) is not None and self.parallel_devices:
            self.num_nodes = launch.nodes
            self.parallel_devices = _devices_for(launch.ranks_per_node, self.parallel_devices)
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io = CumulusCheckpointIO()
        super().set_world_ranks()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        if self._compress_gradients is not None:
            assert isinstance(self.model, DistributedDataParallel)
            self.model.register_comm_hook(_COMPRESSED_TYPES[self._compress_gradients], _average_compressed)


def _duration(timeout: object) -> timedelta:
    if isinstance(timeout, timedelta):
        return timeout
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
        raise InputError("timeout", timeout, "is not a duration", "Use a timedelta, or a number of seconds above 0.")
    return timedelta(seconds=timeout)


def _devices_for(count: int, given: list[torch.device]) -> list[torch.device]:
    if len(given) == count:
        return given
    if given[0].type != "cuda" or torch.cuda.device_count() == 1:  # Slurm may show each task only its own GPU.
        return given[:1] * count
    if count > torch.cuda.device_count():
        fix = f"Start at most {torch.cuda.device_count()}, one for each GPU."
        raise InputError("ranks per node", count, "is more than there are GPUs", fix)
    return [torch.device("cuda", index) for index in range(count)]


def _average_compressed(
    dtype: torch.dtype,
    bucket: dist.GradBucket,  # type: ignore[name-defined]  # DDP checks this annotation.
) -> torch.futures.Future[torch.Tensor]:
    """torch has such hooks, but Lightning registers them only on a GPU, and the one for bf16 demands NCCL."""
    gradients = bucket.buffer()
    compressed = (gradients / dist.get_world_size()).to(dtype)
    summed: torch.futures.Future[list[torch.Tensor]] = dist.all_reduce(compressed, async_op=True).get_future()
    return summed.then(lambda done: gradients.copy_(done.value()[0]))
