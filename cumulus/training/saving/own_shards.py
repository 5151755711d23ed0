"""A rank's shards as plain tensors, for a checkpoint that comes back to the same ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cumulus.training.saving.shards import is_sharded

_KEY = "cumulus_spread"


def has_shards(state: Any) -> bool:
    """Of what `as_plain` has returned."""
    return isinstance(state, dict) and _KEY in state


def as_plain(state: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    if not any(map(is_sharded, tensors)):
        return state
    return {_KEY: list(map(_spread, tensors)), "state": tree_map_only(torch.Tensor, _local, state)}


def as_sharded(state: Any, parameters: Iterable[Any]) -> Any:
    """A mesh holds process groups and cannot be saved, so it is taken from the live `parameters`."""
    if not has_shards(state):
        return state
    from torch.distributed.tensor import DTensor

    meshes = {_name_of(value.device_mesh): value.device_mesh for value in parameters if is_sharded(value)}
    spreads = iter(state[_KEY])

    def rebuilt(local: torch.Tensor) -> torch.Tensor:
        if (spread := next(spreads)) is None:
            return local
        mesh, placements, shape, stride = spread
        return DTensor.from_local(local, meshes[mesh], placements, shape=shape, stride=stride)

    return tree_map_only(torch.Tensor, rebuilt, state["state"])


def _spread(tensor: Any) -> tuple[Any, ...] | None:
    if not is_sharded(tensor):
        return None
    return _name_of(tensor.device_mesh), tensor.placements, tensor.shape, tensor.stride()


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _name_of(mesh: Any) -> str:
    return f"{mesh.mesh_dim_names} {tuple(mesh.shape)}"
