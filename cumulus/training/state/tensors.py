"""Telling whether two sets of tensors hold the same, from a sample of each."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch

from cumulus.training.state.outline import outline


def tensors_outline(values: Iterable[Any]) -> int:
    """Of this rank's shard, where a tensor is spread over several. Other values count too."""
    return zlib.crc32(repr([outline(_local(value)) for value in values]).encode())


def _local(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.to_local().detach() if hasattr(value, "to_local") else value.data
