"""`ModelParallelStrategy`: FSDP2 and tensor parallelism, whose parameters are DTensors on a mesh of ranks."""

from typing import Any

import torch

from cumulus.process.patches import patched
from cumulus.training.saving import shards
from cumulus.training.saving.layouts import Sharded
from cumulus.training.saving.left_out import fingerprint
from cumulus.training.state.outline import is_dense
from lightning_cumulus.state.models.whole import WholeModel
from lightning_cumulus.state.weights import Weights


class MeshedModel(WholeModel):
    def layout(self) -> Sharded:
        return Sharded(self._ranks, self._module)

    @property
    def replicas(self) -> int:
        return int(self._strategy.distributed_sampler_kwargs["num_replicas"])

    def saved_rank(self, saved: dict[str, Any]) -> int | None:
        # Ranks that share a layer must draw the same numbers, and on another mesh they are other ranks.
        is_same_mesh = (len(saved["ranks"]), saved.get("replicas")) == (self._ranks.size, self.replicas)
        return self._ranks.rank if is_same_mesh else 0

    def dump(self) -> dict[str, Any]:
        # The strategy's own way copies every shard, and steps an optimizer that has no state yet.
        with (
            patched(self._strategy, "lightning_module_state_dict", lambda _: self._module.state_dict()),
            patched(self._strategy, "optimizer_state", lambda _, optimizer: optimizer.state_dict()),
        ):
            return super().dump()

    def own_state(self, *, with_gradients: bool) -> dict[str, Any]:
        """Nothing keeps a parameter that the script has not sharded the same on all ranks."""
        plain = {name: value for name, value in self._module.state_dict().items() if is_dense(value)}
        parameters = dict(self._module.named_parameters())
        gradients = {name: parameters[name].grad for name in plain if with_gradients and name in parameters}
        marks = {
            name: [fingerprint(part) for part in (value, gradients.get(name)) if is_dense(part)]
            for name, value in plain.items()
        }
        firsts = self._ranks.from_first(lambda: marks)
        return {
            name: {
                "value": value,
                "gradient": gradients.get(name),
                "optimizers": [dict(item.state.get(parameters.get(name), {})) for item in self._trainer.optimizers],
            }
            for name, value in plain.items()
            if marks[name] != firsts.get(name)
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        values, parameters = self._module.state_dict(), dict(self._module.named_parameters())
        for name, own in state.items():
            with torch.no_grad():
                values[name].copy_(own["value"])
            if name in parameters:
                parameters[name].grad = own["gradient"]
                for optimizer, saved in zip(self._trainer.optimizers, own["optimizers"], strict=True):
                    optimizer.state.update({parameters[name]: saved} if saved else {})

    def prepare(self, checkpoint: dict[str, Any]) -> Weights | None:
        self._load_with(
            lambda saved, strict: shards.load_weights(self._module, saved["state_dict"], strict=strict),
            lambda saved: shards.load_optimizers(self._strategy.optimizers, saved["optimizer_states"]),
        )
        return super().prepare(checkpoint)
