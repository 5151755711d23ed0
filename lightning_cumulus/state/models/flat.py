"""`FSDPStrategy`: the first FSDP, which holds each unit's parameters as one flat tensor, cut among the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from cumulus.process.patches import patched
from cumulus.training.agreement import Ranks
from cumulus.training.saving import shards
from cumulus.training.saving.layouts import Sharded, SingleFile
from lightning_cumulus.adapter import Internals
from lightning_cumulus.state.models.whole import WholeModel
from lightning_cumulus.state.start_hooks import has_own_start_hooks

_Wrapper = fsdp.FullyShardedDataParallel


class FlatModel(WholeModel):
    """A checkpoint is one file or shards, as the strategy's `state_dict_type` says."""

    shows_parameters = False

    def __init__(self, internals: Internals, ranks: Ranks) -> None:
        super().__init__(internals, ranks)
        self._note_shapes_before_setup("FSDP")

    def layout(self) -> SingleFile:
        if not self._internals.saves_fsdp_shards():
            return SingleFile(self._ranks)
        return _FlatShards(self._ranks, self._module, self._empty_shards)

    def dump(self) -> dict[str, Any]:
        # Lightning would number the parameters in the module's order, which is not that of an optimizer's groups.
        def optimizer_state(_: object, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
            with self._state_dicts(sharded=self._internals.saves_fsdp_shards(), only_first=True):
                return _Wrapper.optim_state_dict(self._strategy.model, optimizer)

        with patched(self._strategy, "optimizer_state", optimizer_state):
            return super().dump()

    def gradients(self) -> dict[str, Any]:
        return {}

    def own_state(self, *, with_gradients: bool) -> dict[str, Any]:
        named = self._module.named_parameters() if with_gradients else ()
        return {name: value.grad.clone() for name, value in named if value.grad is not None}

    def load_own_state(self, state: dict[str, Any]) -> None:
        for name, parameter in self._module.named_parameters():
            if name in state:
                parameter.grad = state[name]

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        self._load_with(self._load_weights, self._load_optimizers)

    def _load_weights(self, checkpoint: dict[str, Any], strict: bool) -> None:
        weights = checkpoint["state_dict"]
        with self._state_dicts(sharded=any(map(shards.is_spread, weights.values()))):
            self._strategy.model.load_state_dict(weights, strict=strict)

    def _load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        if has_own_start_hooks(self._trainer):  # They have run again since the weights were loaded.
            self._load_weights(checkpoint, self._module.strict_loading)
        with self._state_dicts(sharded=False):
            for optimizer, saved in zip(self._strategy.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(_Wrapper.optim_state_dict_to_load(self._strategy.model, optimizer, saved))

    def _empty_shards(self) -> dict[str, Any]:
        with self._state_dicts(sharded=True):
            return dict(self._strategy.model.state_dict())

    def _state_dicts(self, *, sharded: bool, only_first: bool = False) -> Any:
        model, kinds = self._strategy.model, fsdp.StateDictType
        if sharded:
            weights, optimizers = fsdp.ShardedStateDictConfig(True), fsdp.ShardedOptimStateDictConfig(True)
            return _Wrapper.state_dict_type(model, kinds.SHARDED_STATE_DICT, weights, optimizers)
        configs = fsdp.FullStateDictConfig(True, only_first), fsdp.FullOptimStateDictConfig(True, only_first)
        return _Wrapper.state_dict_type(model, kinds.FULL_STATE_DICT, *configs)


class _FlatShards(Sharded):
    """FSDP loads weights only from tensors like those that it saves, and an optimizer's state from any DTensor."""

    def __init__(self, ranks: Ranks, module: Any, empty_shards: Callable[[], dict[str, Any]]) -> None:
        super().__init__(ranks, module)
        self._empty_shards = empty_shards

    def _places(self, main: dict[str, Any]) -> shards.Places:
        weights = self._empty_shards()
        return shards.places((value, weights.get(name)) for name, value in main["state_dict"].items())

    def _mesh(self) -> Any:
        return init_device_mesh(self._module.device.type, (self._ranks.size,))
