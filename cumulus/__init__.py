"""Cumulus inside a job, and the client that submits one."""

from typing import TYPE_CHECKING

from cumulus.errors import CumulusError, InputError
from cumulus.lazy import on_demand
from cumulus.moved import forward_modules

if TYPE_CHECKING:
    from cumulus.integrations.loops.job import CumulusJob
    from cumulus.integrations.transformers.callback import CumulusTrainerCallback
    from cumulus_scheduler.client import CumulusClient

__version__ = "0.1.0"
__all__ = ["CumulusClient", "CumulusError", "CumulusJob", "CumulusTrainerCallback", "InputError"]

forward_modules()

# Every command and every process of a job imports this package, and each needs at most one of these.
__getattr__ = on_demand(
    __name__,
    {
        ".integrations.loops.job": "CumulusJob",
        ".integrations.transformers.callback": "CumulusTrainerCallback",
        "cumulus_scheduler.client": "CumulusClient",
    },
)
