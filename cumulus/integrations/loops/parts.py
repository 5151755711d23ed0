"""What a hand-written loop trains: its models, optimizers, schedulers and whatever else has a state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cumulus.errors import InputError
from cumulus.training.identity import digest
from cumulus.training.saving import own_shards
from cumulus.training.state.tensors import tensors_outline

_EASILY_FORGOTTEN = (Optimizer, LRScheduler, ReduceLROnPlateau, torch.amp.GradScaler)
_AVERAGES = ("EMAModel", "ExponentialMovingAverage")
"""Those of diffusers and torch-ema, which are no modules."""


class Parts:
    def __init__(self, given: Iterable[Any]) -> None:
        parts = [part for item in given for part in _unwrapped(item)]
        inner = (inner for part in parts if isinstance(part, torch.nn.Module) for inner in part.modules())
        self.data_parallel = [part for part in inner if isinstance(part, DistributedDataParallel)]
        # Without that wrapper, which the same script may not use on one GPU.
        self._parts = [part.module if isinstance(part, DistributedDataParallel) else part for part in parts]
        self.modules = [part for part in self._parts if isinstance(part, torch.nn.Module)]
        self.optimizers = [part for part in self._parts if isinstance(part, Optimizer)]
        self.weights = [value for part in self._parts if hasattr(part, "parameters") for value in part.parameters()]
        held = set(map(id, self.weights))
        for optimizer in self.optimizers:
            if not all(id(value) in held for group in optimizer.param_groups for value in group["params"]):
                problem = "trains parameters that would not be saved"
                raise InputError("optimizer", type(optimizer).__name__, problem, "Pass their model to `epochs` too.")

    @property
    def device(self) -> torch.device:
        on_gpu = [value.device for value in self.weights if value.is_cuda]
        return on_gpu[0] if on_gpu else torch.device("cuda" if torch.cuda.is_initialized() else "cpu")

    @property
    def title(self) -> str:
        return type(getattr(self.modules[0], "_original_module", self.modules[0])).__name__ if self.modules else "loop"

    def parameters(self) -> dict[str, object]:
        """For MLflow."""
        return {
            f"optimizer{number or ''}": {"_target_": type(optimizer), **optimizer.defaults}
            for number, optimizer in enumerate(self.optimizers)
        }

    def settings(self) -> dict[str, object]:
        """What makes it this training and no other."""
        defaults = [optimizer.defaults for optimizer in self.optimizers]
        return {
            "parts": digest([type(part).__name__ for part in self._parts]),
            "parameter shapes": digest([() if is_lazy(value) else value for value in self.weights]),
            "optimizer settings": digest(defaults),
        }

    def forgotten(self, variables: Mapping[str, Any]) -> list[str]:
        """The names of those among `variables` that a loop would hardly have without depending on them."""
        known = set(map(id, self._parts))
        return [
            name
            for name, value in variables.items()
            if (isinstance(_innermost(value), _EASILY_FORGOTTEN) or type(value).__name__ in _AVERAGES)
            and id(_innermost(value)) not in known
            and getattr(value, "_enabled", True)
        ]

    def outlines_of_others(self, namespaces: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
        """Of the tensors in the script's models that are not saved. They may be frozen, or an average."""
        saved = {*map(id, self.weights), *(id(value) for module in self.modules for value in module.buffers())}
        models = {name: value for values in namespaces.values() for name, value in values.items()}
        return {
            name: tensors_outline(value for value in (*model.parameters(), *model.buffers()) if id(value) not in saved)
            for name, model in models.items()
            if isinstance(model, torch.nn.Module) and not any(map(is_lazy, model.parameters()))
        }

    def on_step(self, hook: Callable[[], None]) -> list[Any]:
        """Returns the handles that remove it."""
        return [optimizer.register_step_post_hook(lambda *_: hook()) for optimizer in self.optimizers]

    def capture(self) -> list[Any]:
        """With the live tensors."""
        return [own_shards.as_plain(part.state_dict()) for part in self._parts]

    def load(self, states: list[Any]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(own_shards.as_sharded(state, self.weights))

    def modes(self) -> list[list[bool]]:
        return [[part.training for part in module.modules()] for module in self.modules]

    def set_modes(self, modes: list[list[bool]]) -> None:
        for module, flags in zip(self.modules, modes, strict=True):
            for part, training in zip(module.modules(), flags, strict=False):
                part.training = training


class _Tensors:
    """Parameters without their module, such as a large model's adapters."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors

    def parameters(self) -> list[torch.Tensor]:
        return self._tensors

    def state_dict(self) -> list[torch.Tensor]:
        return [tensor.detach() for tensor in self._tensors]

    def load_state_dict(self, state: list[torch.Tensor]) -> None:
        for tensor, saved in zip(self._tensors, state, strict=True):
            tensor.detach().copy_(saved)


def _unwrapped(item: Any) -> Iterator[Any]:
    if type(item).__module__.startswith("deepspeed") or type(item).__name__.startswith("DeepSpeed"):
        fix = "Save with its own `save_checkpoint`, or train with the Trainer of transformers."
        raise InputError("part", type(item).__name__, "keeps a state that only DeepSpeed can save", fix)
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        yield _innermost(item)
        # Accelerate and Fabric keep the scaler of mixed precision out of the script's sight.
        plugin = getattr(vars(item).get("_strategy"), "precision", item)
        if isinstance(item, Optimizer) and (scaler := getattr(plugin, "scaler", None)) is not None:
            yield scaler
    elif item is not None:
        tensors = list(item) if isinstance(item, Iterable) and not torch.is_tensor(item) else [item]
        if not (tensors and all(map(torch.is_tensor, tensors))):
            fix = "Pass models, optimizers, schedulers, scalers and lists of parameters, each as an argument."
            raise InputError("part", item, "has no state_dict and load_state_dict", fix)
        yield _Tensors(tensors)


def _innermost(item: Any) -> Any:
    """The optimizer or the scheduler in Accelerate's or Fabric's wrapper."""
    if type(item).__name__ == "AcceleratedScheduler":
        return item.scheduler
    is_wrapper = isinstance(item, Optimizer) and type(item).__name__.startswith(("Accelerated", "Fabric"))
    return item.optimizer if is_wrapper else item
