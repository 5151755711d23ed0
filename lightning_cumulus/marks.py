"""What a Lightning fit is known by."""

import inspect
from collections.abc import Sequence
from typing import Any

from cumulus.training.identity import describe_loader, digest, hyperparameters, layout
from cumulus.training.marks import FitMarks
from cumulus.training.state.contents import contents


def marks_of(
    trainer: Any, module: Any, loaders: Sequence[Any], datamodule: Any, finished: Sequence[tuple[str, str]]
) -> FitMarks:
    """Where the script calls `fit`. `finished` has the `summary` of each fit before this one."""
    settings = {
        "module": type(module).__qualname__,
        "parameter shapes": layout(module),
        "hyperparameters": contents(_arguments(module), "settings"),
        "DataModule": datamodule and contents([type(datamodule), _arguments(datamodule)], "settings"),
        "loaders": digest([describe_loader(loader) for loader in loaders]),
        "precision": digest([trainer.precision, trainer.gradient_clip_val]),
    }
    limits = [trainer.max_epochs, trainer.max_steps]
    return FitMarks.take(settings, [loaders, datamodule], module.parameters(), finished, limits=limits)


def _arguments(owner: Any) -> dict[str, object]:
    """Its hyperparameters, and the text that it keeps under the name of an argument, such as an optimizer's name."""
    names = inspect.signature(type(owner).__init__).parameters
    texts = {name: value for name, value in vars(owner).items() if name in names and isinstance(value, str)}
    return {**texts, **hyperparameters(owner)}
