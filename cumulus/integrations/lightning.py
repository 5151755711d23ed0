"""Has the fits of a script that knows nothing of Cumulus go through `lightning_cumulus`."""

import importlib
import sys

from cumulus.training import attachment

TRAINER = "Lightning's Trainer"


def attach() -> None:
    """Runs once a job has imported `lightning` or `pytorch_lightning`."""
    packages = [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not (packages and attachment.is_wanted()):  # A project may have a `lightning.py` of its own.
        return
    try:
        # By name, since that package stands on this one.
        importlib.import_module("lightning_cumulus.launch").intercept()
    except Exception as error:
        version = getattr(packages[0], "__version__", "of an unknown version")
        attachment.decline(TRAINER, f"beside Lightning {version}, importing lightning_cumulus failed with {error!r}")
