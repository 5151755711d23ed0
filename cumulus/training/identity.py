"""What makes two training runs the same run."""

import dataclasses
import enum
import hashlib
import inspect
import json
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

# These follow the machine, and a run may move to another one.
MACHINE_SETTINGS = re.compile(r"(.*_)?workers|pin_memory|prefetch_factor")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()[:16]


def hyperparameters(owner: Any) -> dict[str, object]:
    """Those that it saves, and the numbers that it keeps under the name of an argument, as in `self.lr = lr`."""
    names = inspect.signature(type(owner).__init__).parameters
    kept = {name: value for name, value in vars(owner).items() if name in names and isinstance(value, int | float)}
    return {**kept, **getattr(owner, "hparams", {})}


def layout(module: torch.nn.Module) -> str:
    """The same for models that can load each other's weights."""
    lazy = torch.nn.parameter.UninitializedParameter
    return digest({name: () if isinstance(value, lazy) else value for name, value in module.named_parameters()})


def describe_loader(loader: Any) -> list[object]:
    dataset = getattr(loader, "dataset", loader)
    description = [type(dataset).__qualname__, getattr(loader, "batch_size", None)]
    if not isinstance(
        dataset, torch.utils.data.IterableDataset
    ):  # A stream's length is often that of one rank's share.
        with suppress(TypeError, NotImplementedError):
            description.append(len(dataset))
    return description


def _plain(value: Any) -> object:
    """JSON that is equal in every process for equal values."""
    if isinstance(value, Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        names = vars(value) if isinstance(value, Namespace) else [item.name for item in dataclasses.fields(value)]
        return _plain({name: getattr(value, name, None) for name in names})
    if isinstance(value, str | int | float | None) and not isinstance(value, enum.Enum):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items() if not MACHINE_SETTINGS.fullmatch(str(name))}
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_plain(item), sort_keys=True) for item in value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    # The order in which a set prints, inside some other object, differs between processes, as addresses do.
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(value)).replace("__mp_main__", "__main__")
    return re.sub(r"\{([^{}:]*)\}", lambda found: str(sorted(found[1].split(", "))), text)
