"""Optimizers that a script reshapes in training: by adding a group of parameters, or by replacing them."""

from typing import Any

from cumulus.errors import CumulusError

Shapes = list[dict[str, Any]]
"""For each optimizer its class, and the names of the parameters in each group."""


def describe(trainer: Any) -> Shapes:
    names = {id(value): name for name, value in trainer.lightning_module.named_parameters()}
    return [
        {
            "kind": type(optimizer).__name__,
            "groups": [[names.get(id(value)) for value in group["params"]] for group in optimizer.param_groups],
        }
        for optimizer in trainer.optimizers
    ]


def can_load(trainer: Any, saved: Shapes) -> bool:
    current = describe(trainer)
    return _kinds(current) == _kinds(saved) and list(map(_sizes, current)) == list(map(_sizes, saved))


def reshape(trainer: Any, saved: Shapes) -> None:
    """Give the trainer optimizers that can load the saved ones' state."""
    if _kinds(describe(trainer)) != _kinds(saved):
        trainer.strategy.setup_optimizers(trainer)  # `configure_optimizers` may choose by the epoch.
    current = describe(trainer)
    if _kinds(current) != _kinds(saved):
        raise CumulusError(f"The run was trained with {_kinds(saved)}, and the script now has {_kinds(current)}.")
    parameters = dict(trainer.lightning_module.named_parameters())
    for optimizer, shape, wanted in zip(trainer.optimizers, current, saved, strict=True):
        if _sizes(shape) == _sizes(wanted):
            continue
        if any(name not in parameters for group in wanted["groups"] for name in group):
            raise CumulusError(f"The run's {wanted['kind']} had parameters that the module does not have.")
        optimizer.param_groups.clear()
        for group in wanted["groups"]:
            optimizer.add_param_group({"params": [parameters[name] for name in group]})


def _kinds(shapes: Shapes) -> str:
    return " and ".join(shape["kind"] for shape in shapes) or "no optimizer"


def _sizes(shape: dict[str, Any]) -> list[int]:
    return [len(group) for group in shape["groups"]]
