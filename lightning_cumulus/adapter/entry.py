"""The ways into Lightning, and the versions that have them."""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cumulus.errors import CumulusError

SUPPORTED_SERIES = "2.6"
PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_listeners: dict[int, Callable[..., None]] = {}


def package_of(trainer: Any) -> str:
    return next(name for kind in type(trainer).__mro__ for name in PACKAGES if kind.__module__.startswith(f"{name}."))


def check_version(trainer: Any) -> None:
    version = sys.modules[package_of(trainer)].__version__
    if not re.match(rf"{re.escape(SUPPORTED_SERIES)}\.", version):
        raise CumulusError(
            f"Lightning {version} is not supported: exact resume depends on the inner workings of its loops, and "
            f"this release knows those of {SUPPORTED_SERIES}. Install 'lightning=={SUPPORTED_SERIES}.*'."
        )


def intercept_fits(around: Callable[..., Any]) -> None:
    """Have `around(launch, trainer, function, *arguments)` stand in for `launch(trainer, function, *arguments)`.

    No hook runs early enough to guard the start of the ranks, or in the parent of spawned ones.
    """
    for name in PACKAGES:
        call: Any = sys.modules.get(f"{name}.trainer.call")
        launch = getattr(call, "_call_and_handle_interrupt", None)
        if launch is not None and not (isinstance(launch, partial) and launch.func is around):
            call._call_and_handle_interrupt = partial(around, launch)


@contextmanager
def hearing_hooks(call: Any, trainer: Any, listener: Callable[..., None]) -> Iterator[None]:
    """`listener(name, *arguments)` runs after the callbacks' hooks, without being among the callbacks.

    `call` is Lightning's module of that name. It stays patched, since other threads may have trainers too.
    """
    if getattr(call._call_callback_hooks, "func", None) is not _call_hooks:
        call._call_callback_hooks = partial(_call_hooks, call._call_callback_hooks)
    _listeners[id(trainer)] = listener
    try:
        yield
    finally:
        del _listeners[id(trainer)]


def _call_hooks(original: Callable[..., None], trainer: Any, hook_name: str, *arguments: Any, **options: Any) -> None:
    original(trainer, hook_name, *arguments, **options)
    if listener := _listeners.get(id(trainer)):
        listener(hook_name, *arguments)


def intercept_cluster_detection(strategy_names: Collection[str], choose: Callable[[], Any]) -> None:
    """For a strategy given by one of these names, `choose` comes first. If it returns None, Lightning chooses.

    Lightning looks at the cluster, and may refuse it, before it builds the strategy that a name stands for.
    """
    module = sys.modules.get("lightning.pytorch.trainer.connectors.accelerator_connector")
    kind: Any = getattr(module, "_AcceleratorConnector", None)
    if (detect := getattr(kind, "_choose_and_init_cluster_environment", None)) is None:
        return  # An unknown version, which `fit` reports.

    def replacement(connector: Any) -> Any:
        is_ours = connector._strategy_flag in strategy_names and connector._cluster_environment_flag is None
        return (is_ours and choose()) or detect(connector)

    kind._choose_and_init_cluster_environment = replacement
