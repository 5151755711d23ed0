"""Runs a LightningModule's own hooks, under a Trainer that never fits."""

import inspect
import logging
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_EPOCHS, _STEPS = 10, 1000


def set_up(module: Any, datamodule: Any, reads_data: bool) -> None:
    """What a fit does first. Modules build layers in these hooks, and ask the Trainer about the run."""
    bases = [base.__module__ for base in type(module).__mro__]
    package = next((name for name in _PACKAGES if any(base.startswith(f"{name}.") for base in bases)), None)
    if package is None:
        return
    logging.getLogger(package).setLevel(logging.ERROR)
    # The real property would read the training data, which a module that is given its batch need not have.
    idle = type("Trainer", (import_module(package).Trainer,), {"estimated_stepping_batches": _STEPS})
    with torch.device("cpu"):
        trainer = idle(accelerator="cpu", devices=1, max_epochs=_EPOCHS, max_steps=_STEPS, barebones=True)
    trainer.logger = import_module(f"{package}.loggers.logger").DummyLogger()
    trainer.datamodule, module.trainer = datamodule, trainer
    trainer.strategy.connect(module)
    module.log = module.log_dict = lambda *_, **__: None
    if reads_data:
        module.prepare_data()
    # A module that is given its batch may look for a data set that is not here.
    with nullcontext() if reads_data or datamodule else suppress(Exception):
        module.setup("fit")
    module.configure_model()


def has_data(module: Any) -> bool:
    loader = getattr(type(module), "train_dataloader", None)
    return loader is not None and not loader.__module__.startswith(_PACKAGES)


def optimizers(module: Any) -> list[torch.optim.Optimizer]:
    if steps_itself(module):  # It then asks the Trainer for them.
        module.trainer.strategy.setup_optimizers(module.trainer)
        return list(module.trainer.optimizers)
    return [leaf for leaf in tree_leaves(module.configure_optimizers()) if isinstance(leaf, torch.optim.Optimizer)]


def steps_itself(module: Any) -> bool:
    return not getattr(module, "automatic_optimization", True)


def training_step(module: Any, batch: Any) -> Any:
    """The loss."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    result = module.training_step(batch, *([0] if takes_index else []))
    return result.get("loss") if isinstance(result, Mapping) else result
