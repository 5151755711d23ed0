"""A user's own model, from a function in their file."""

import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from cumulus.errors import InputError, suggest
from cumulus_predictor.jobs import adapters
from cumulus_predictor.jobs.loop import DTYPES, Job, autocast
from cumulus_predictor.plan import Plan

_NO_BATCH = "Return (model, batch), or give the model a train_dataloader or an example_input_array."


def build(plan: Plan, device: str) -> Job:
    path, _, name = plan.model.name.rpartition(":")
    made = _call(_load(Path(path), name), plan, device)
    model, batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError("factory", name, f"returned a {type(model).__name__}", "Return a model, or (model, batch).")
    batch = _resized(_first_batch(model, batch, name), None if "batch_size" in plan.assumed else plan.batch_size)
    dtype = None if "weights_dtype" in plan.assumed and not plan.narrowed else DTYPES[plan.weights_dtype]
    _move(model, device, dtype)
    model.train(plan.training)
    notes = []
    if plan.lora_rank or plan.quantization != "none":
        with torch.device(device):
            notes = adapters.prepare(model, plan)
    if plan.workload.gradient_checkpointing:
        _enable_checkpointing(model)
    if hasattr(model, "training_step"):
        model.log = model.log_dict = lambda *_, **__: None  # type: ignore[assignment]

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    def forward() -> tuple[torch.Tensor, object]:
        with autocast(plan, device):
            return _loss(model, tree_map_only(torch.Tensor, place, batch), plan)

    shapes = ", ".join(str(tuple(leaf.shape)) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
    own = hasattr(model, "configure_optimizers") and "optimizer" in plan.assumed
    return Job(model, forward, optimizers=_optimizers(model) if own else None, notes=[f"The batch: {shapes}.", *notes])


def _load(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"_traced_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise InputError("file", str(path), "is not a Python file", "Give FILE.py:FACTORY.")
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise InputError("factory", name, f"is not a function or class in {path.name}", suggest(name, names))
    return getattr(module, name)


def _call(factory: Any, plan: Plan, device: str) -> Any:
    """Without allocating the weights if it can. Code that loads them or reads values gets the CPU instead."""
    offered = {name: getattr(plan.workload, name) for name in ("batch_size", "sequence_length")}
    wanted = inspect.signature(factory).parameters
    given = {name: value for name, value in offered.items() if name in wanted and value and name not in plan.assumed}
    if "batch_size" in wanted and wanted["batch_size"].default is inspect.Parameter.empty:
        given["batch_size"] = plan.batch_size
    try:
        with torch.device(device):
            return factory(**given)
    except (RuntimeError, TypeError, ValueError):
        return factory(**given)


def _move(model: nn.Module, device: str, dtype: torch.dtype | None) -> None:
    """Moving to the meta device makes new parameters, so those that layers shared are tied again afterwards."""
    first_names: dict[int, str] = {}
    ties = [
        (name, first_names.setdefault(id(parameter), name))
        for name, parameter in model.named_parameters(remove_duplicate=False)
    ]
    model.to(device=device, dtype=dtype)
    for name, first in ties:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def _first_batch(model: Any, batch: Any, name: str) -> Any:
    if isinstance(batch, torch.utils.data.DataLoader):
        return next(iter(batch))
    if hasattr(batch, "train_dataloader"):
        batch.prepare_data()
        batch.setup("fit")
        return next(iter(batch.train_dataloader()))
    if batch is not None:
        return batch
    loader = getattr(type(model), "train_dataloader", None)
    if loader and not loader.__module__.startswith(("lightning.", "pytorch_lightning.")):
        return next(iter(model.train_dataloader()))
    if getattr(model, "example_input_array", None) is None:
        raise InputError("factory", name, "gives no example batch", _NO_BATCH)
    return model.example_input_array


def _resized(batch: Any, size: int | None) -> Any:
    """The first sample, `size` times."""
    if size is None:
        return batch
    return tree_map_only(torch.Tensor, lambda x: x[:1].expand(size, *x.shape[1:]).contiguous() if x.ndim else x, batch)


def _enable_checkpointing(model: nn.Module) -> None:
    for module in model.modules():
        for method in (
            "activation_checkpointing_enable",
            "gradient_checkpointing_enable",
            "enable_gradient_checkpointing",
        ):
            if hasattr(module, method):
                getattr(module, method)()
                return
    problem = "cannot be switched on from outside this model"
    raise InputError("gradient_checkpointing", True, problem, "Use torch.utils.checkpoint in the model's own code.")


def _optimizers(model: Any) -> list[torch.optim.Optimizer]:
    return [leaf for leaf in tree_leaves(model.configure_optimizers()) if isinstance(leaf, torch.optim.Optimizer)]


def _loss(model: Any, batch: Any, plan: Plan) -> tuple[torch.Tensor, object]:
    if plan.training and hasattr(model, "training_step"):
        if not getattr(model, "automatic_optimization", True):
            problem = "needs a Trainer to step its optimizers"
            raise InputError("automatic_optimization", False, problem, "Return its network and a batch instead.")
        takes_index = len(inspect.signature(model.training_step).parameters) > 1
        result = model.training_step(batch, *([0] if takes_index else []))
        return (result["loss"] if isinstance(result, Mapping) else result), None
    arguments = list(batch) if isinstance(batch, list | tuple) else [batch]
    targets = arguments.pop() if len(arguments) > 1 and not _accepts(model, arguments) else None
    outputs = model(**batch) if isinstance(batch, Mapping) else model(*arguments)
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    first = next(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))
    if loss is None and isinstance(targets, torch.Tensor) and plan.training and targets.shape == first.shape[:-1]:
        loss = nn.functional.cross_entropy(first.flatten(0, -2), targets.flatten().long())
    return (first.mean() if loss is None else loss), outputs


def _accepts(model: nn.Module, arguments: list[Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*arguments)
    except TypeError:
        return False
    return True
