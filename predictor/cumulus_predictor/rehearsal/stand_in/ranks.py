"""Lets rank 0 run a job of any size alone. NCCL's stand-in answers for the others, and this does for the rest."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_FOR_EACH_DEVICE = "cpu:fake,cuda:nccl"


def stand_for_all() -> None:
    if dist.is_available():
        _replace("init_process_group", _alone(dist.init_process_group))
        _replace("new_group", _without_gloo(dist.new_group))
        _replace("monitored_barrier", lambda *args, **kwargs: None)
        _replace("gather", _gather)


def _replace(name: str, function: Callable[..., Any]) -> None:
    setattr(dist, name, function)
    setattr(distributed_c10d, name, function)


def _backend(asked: object) -> str:
    """Gloo would wait for its peers to connect."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 - it registers the backend.

    return "nccl" if str(asked).lower() in ("nccl", "cuda:nccl") else _FOR_EACH_DEVICE


def _alone(start: Callable[..., None]) -> Callable[..., None]:
    @wraps(start)
    def start_alone(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind(*args, **kwargs).arguments
        rank = given.get("rank", -1)
        if (rank if rank >= 0 else int(os.environ.get("RANK", 0))) > 0:
            os._exit(0)
        size = given.get("world_size", -1)
        size = size if size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        # With `device_id`, groups are split off by a vote, from which one rank cannot tell their sizes.
        start(_backend(given.get("backend")), store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=size)

    return start_alone


def _without_gloo(create: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create)
    def create_alone(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(create).bind(*args, **kwargs).arguments
        return create(given.get("ranks"), backend=given.get("backend") and _backend(given["backend"]))

    return create_alone


def _gather(tensor: torch.Tensor, gather_list: list[torch.Tensor] | None = None, *args: Any, **kwargs: Any) -> Any:
    return (
        dist.all_gather(gather_list, tensor, kwargs.get("group"), kwargs.get("async_op", False))
        if gather_list
        else None
    )
