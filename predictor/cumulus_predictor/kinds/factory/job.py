"""A user's own model, from a function in their file."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from cumulus.errors import InputError, suggest
from cumulus_predictor.jobs import adapters
from cumulus_predictor.jobs.loop import DTYPES, ModelJob, autocast
from cumulus_predictor.kinds.factory import lightning_modules
from cumulus_predictor.plan import Plan

_NO_BATCH = "Return (model, batch), or give the model a train_dataloader or an example_input_array."


def build(plan: Plan, device: str) -> ModelJob:
    path, _, name = plan.model.name.rpartition(":")
    made = _call(_load(Path(path), name), plan, device)
    model, batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError("factory", name, f"returned a {type(model).__name__}", "Return a model, or (model, batch).")
    datamodule = batch if hasattr(batch, "train_dataloader") else None
    if datamodule:
        datamodule.prepare_data()
        datamodule.setup("fit")
    reads_data = batch is None and lightning_modules.has_data(model)
    _preferably_on(device, lambda: lightning_modules.set_up(model, datamodule, reads_data))
    batch = _resized(_first_batch(model, batch, name), None if "batch_size" in plan.assumed else plan.batch_size)
    dtype = None if "weights_dtype" in plan.assumed and not plan.narrowed else DTYPES[plan.weights_dtype]
    _move(model, device, dtype)
    model.train(plan.training)
    _trust_metrics(model)
    notes = []
    if plan.lora_rank or plan.quantization != "none":
        with torch.device(device):
            notes = adapters.prepare(model, plan)
    if plan.workload.gradient_checkpointing:
        _enable_checkpointing(model)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    def forward() -> tuple[torch.Tensor, object]:
        with autocast(plan, device):
            return _loss(model, tree_map_only(torch.Tensor, place, batch), plan)

    shapes = ", ".join(str(tuple(leaf.shape)) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
    manual = plan.training and lightning_modules.steps_itself(model)
    own = manual or (hasattr(model, "configure_optimizers") and "optimizer" in plan.assumed)
    optimizers = lightning_modules.optimizers(model) if own else None
    return ModelJob(model, forward, optimizers=optimizers, steps_itself=manual, notes=[f"The batch: {shapes}.", *notes])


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
    offered = {name: getattr(plan.workload, name) for name in ("batch_size", "sequence_length")}
    wanted = inspect.signature(factory).parameters
    given = {name: value for name, value in offered.items() if name in wanted and value and name not in plan.assumed}
    if "batch_size" in wanted and wanted["batch_size"].default is inspect.Parameter.empty:
        given["batch_size"] = plan.batch_size
    return _preferably_on(device, lambda: factory(**given))


def _preferably_on(device: str, make: Callable[[], Any]) -> Any:
    """Without allocating the weights if it can. Code that loads them or reads values gets the CPU instead."""
    try:
        with torch.device(device):
            return make()
    except (RuntimeError, TypeError, ValueError):
        return make()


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


def _trust_metrics(model: nn.Module) -> None:
    """torchmetrics checks the values of what it is given, and a trace has none."""
    for module in model.modules():
        if any(base.__module__.startswith("torchmetrics.") for base in type(module).__mro__):
            vars(module)["validate_args"] = False


def _first_batch(model: Any, batch: Any, name: str) -> Any:
    if isinstance(batch, torch.utils.data.DataLoader):
        return next(iter(batch))
    if hasattr(batch, "train_dataloader"):
        return next(iter(batch.train_dataloader()))
    if batch is not None:
        return batch
    if lightning_modules.has_data(model):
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


def _loss(model: Any, batch: Any, plan: Plan) -> tuple[torch.Tensor, object]:
    if plan.training and hasattr(model, "training_step"):
        return lightning_modules.training_step(model, batch), None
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
