"""The ways into Lightning, and the versions that have them."""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from cumulus.errors import CumulusError

SUPPORTED_SERIES = "2.6"
PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def check_version(version: str) -> None:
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


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original as its first argument."""
    original, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wraps(original)(partial(replacement, original)))
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
