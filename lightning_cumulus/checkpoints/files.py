"""A Lightning checkpoint as files in the store."""

from collections.abc import Mapping
from typing import IO, Any

import torch

from cumulus import snapshot
from cumulus.checkpoints import Checkpoint, CheckpointStore
from lightning_cumulus.ranks import Ranks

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


class SingleFile:
    """The first rank has the whole checkpoint, and writes it."""

    def __init__(self, ranks: Ranks) -> None:
        self.is_writer = ranks.is_first

    def commit(self, store: CheckpointStore, state: dict[str, Any], metadata: dict[str, Any], pinned: bool) -> None:
        store.save({MAIN_FILE: lambda stream: write(state, stream)}, metadata, pinned=pinned)

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        with checkpoint.open(MAIN_FILE) as stream:
            return dict(snapshot.load(stream, "torch"))

    def close(self) -> None:
        """It holds nothing open."""
