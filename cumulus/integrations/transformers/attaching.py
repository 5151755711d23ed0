"""Has a script that knows nothing of Cumulus go through the callback."""

import importlib
import sys

from cumulus.training import attachment

TRAINER = "the Trainer of transformers"


def attach() -> None:
    """Runs once a job has imported `transformers.trainer`."""
    if not attachment.is_wanted():
        return
    try:
        importlib.import_module("cumulus.integrations.transformers.callback")
    except Exception as error:
        version = getattr(sys.modules["transformers"], "__version__", "of an unknown version")
        attachment.decline(TRAINER, f"beside transformers {version}, importing the callback failed with {error!r}")
