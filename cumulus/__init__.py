"""Cumulus inside a job, and the client that submits one."""

from typing import TYPE_CHECKING

from cumulus.errors import CumulusError, InputError
from cumulus.moved import forward_modules

if TYPE_CHECKING:
    from cumulus.integrations.loops.job import CumulusJob
    from cumulus_scheduler.client import CumulusClient

__version__ = "0.1.0"
__all__ = ["CumulusClient", "CumulusError", "CumulusJob", "InputError"]

forward_modules()


def __getattr__(name: str) -> object:
    """Every command and every process of a job imports this package, and each needs at most one of these."""
    if name == "CumulusJob":
        from cumulus.integrations.loops.job import CumulusJob

        return CumulusJob
    if name == "CumulusClient":
        from cumulus_scheduler.client import CumulusClient

        return CumulusClient
    raise AttributeError(f"module 'cumulus' has no attribute {name!r}")
