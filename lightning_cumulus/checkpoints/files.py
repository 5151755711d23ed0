"""A Lightning checkpoint as files in the store."""

from collections.abc import Mapping
from typing import IO, Any

import torch

MAIN_FILE = "checkpoint.ckpt"
KEY = "cumulus"
"""Where a checkpoint holds what Lightning's own lacks."""
FORMAT_VERSION = 1


def write(checkpoint: Mapping[str, Any], stream: IO[bytes]) -> None:
    try:
        torch.save(checkpoint, stream)
    except RuntimeError as error:
        # After a failed write torch still tries to finish its archive, and reports only that this failed too.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
