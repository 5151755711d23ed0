"""What the script's objects keep in plain attributes, such as the step outputs that a module averages after an epoch.

Whatever changes in training is either put back, or named to the user as starting anew.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection, SumMetric

from cumulus.training.state import plain
from cumulus.training.state.outline import is_library, outline
from lightning_cumulus.adapter import Internals
from lightning_cumulus.state.owners import MOST_BYTES, HookOwner, Owner, Submodule, inherited_names

_SET_THEMSELVES_UP = (MetricCollection, LazyModuleMixin, FullyShardedDataParallel)
_ZEROS_COUNTERS = ("ds_grads_remaining", "applied_pre_backward_ref_cnt")
"""DeepSpeed keeps them on every module, for the hooks of one step."""


class Attributes:
    """Those of the module, its submodules, the callbacks, the DataModule and the training datasets."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._owners = {**_hook_owners(internals), **_submodules(internals), **self._data()}

    def capture(self) -> dict[str, Any]:
        for label, owner in self._data_objects().items():
            if label in self._owners:  # The script may have given the trainer new loaders.
                self._owners[label].owner = owner
        states = {label: owner.capture() for label, owner in self._owners.items()}
        self._keep_to_budget(states)
        return {label: state for label, state in states.items() if state["values"] or state["others"]}

    def restore(self, states: dict[str, Any]) -> list[str]:
        """Returns those that start anew."""
        known = {label: state for label, state in states.items() if label in self._owners}
        return [f"{label}.{name}" for label, state in known.items() for name in self._owners[label].restore(state)]

    def _keep_to_budget(self, states: dict[str, Any]) -> None:
        submodules = (state for label, state in states.items() if isinstance(self._owners[label], Submodule))
        sized = [(plain.size_bytes(state["values"]), state) for state in submodules if state["values"]]
        left = MOST_BYTES
        for size, state in sorted(sized, key=lambda item: item[0]):
            if (left := left - size) < 0:
                state["others"], state["values"] = {name: outline(value) for name, value in state["values"].items()}, {}

    def _data(self) -> dict[str, Owner]:
        lightnings = _lightnings(self._internals.lightning().LightningDataModule())
        return {label: Owner(owner, lightnings) for label, owner in self._data_objects().items()}

    def _data_objects(self) -> dict[str, object]:
        owners = [self._internals.trainer.datamodule, *map(map_style_dataset, self._internals.train_loaders())]
        return _labelled(owner for owner in owners if hasattr(owner, "__dict__"))


def map_style_dataset(loader: object) -> object | None:
    """A stream's attributes are put back with its loader."""
    dataset = loader.dataset if isinstance(loader, DataLoader) else None
    return None if isinstance(dataset, torch.utils.data.IterableDataset) else dataset


def _hook_owners(internals: Internals) -> dict[str, Owner]:
    trainer, module = internals.trainer, internals.trainer.lightning_module
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    saved = [*module.modules(), trainer.strategy.model, *trainer.optimizers, *schedulers]
    saved += [*trainer.callbacks, trainer.datamodule]
    owners: dict[str, Owner] = {
        "module": HookOwner(module, _lightnings(internals.lightning().LightningModule()), saved)
    }
    for label, callback in _labelled(trainer.callbacks).items():
        if not is_library(type(callback)):
            owners[label] = HookOwner(callback, inherited_names(type(callback)), saved)
    return owners


def _submodules(internals: Internals) -> dict[str, Owner]:
    lightnings, of_metrics = _lightnings(internals.lightning().LightningModule()), set(vars(SumMetric()))
    owners: dict[str, Owner] = {}
    for name, part in internals.trainer.lightning_module.named_modules(prefix="module"):
        if isinstance(part, Metric):
            owners[name] = Submodule(part, {*of_metrics, *part.metric_state, *_ZEROS_COUNTERS})
        elif name != "module" and not isinstance(part, _SET_THEMSELVES_UP):
            owners[name] = Submodule(part, lightnings)
    return owners


def _lightnings(bare: object) -> set[str]:
    """The attributes that are Lightning's and torch's, and not the script's, as a new object shows."""
    return {*vars(bare), "_hparams", "_hparams_initial", *_ZEROS_COUNTERS}


def _labelled(owners: Iterable[object]) -> dict[str, object]:
    counts: Counter[str] = Counter()
    labelled = {}
    for owner in owners:
        name = type(owner).__name__
        labelled[f"{name}[{counts[name]}]" if counts[name] else name] = owner
        counts[name] += 1
    return labelled
