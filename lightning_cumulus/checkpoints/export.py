"""Using a checkpoint outside the fit that wrote it."""

import os

import torch

from cumulus.storage.locations import Location
from cumulus.training.saving import left_out
from cumulus.training.saving.files import KEY
from lightning_cumulus.checkpoints.io import CumulusCheckpointIO, write_whole


def consolidate(source: "str | os.PathLike[str]", destination: "str | os.PathLike[str]") -> None:
    """Write a checkpoint, sharded or not, as one file that `load_from_checkpoint` reads.

    `source` is a checkpoint's file or folder, or a folder of checkpoints. It must be one that you trust.
    """
    checkpoint = CumulusCheckpointIO().load_checkpoint(source, weights_only=False)
    write_whole(checkpoint, Location.parse("destination", destination))


def load_weights(module: torch.nn.Module, source: "str | os.PathLike[str]") -> None:
    """Load a checkpoint's weights. If it leaves parameters out, first check that the module has the same ones.

    `source` is as for `consolidate`.
    """
    checkpoint = CumulusCheckpointIO().load_checkpoint(source, weights_only=False)
    skipped = checkpoint.get(KEY, {}).get("left_out", {})
    left_out.verify(module, skipped, os.fspath(source))
    left_out.fill(checkpoint["state_dict"], skipped, module.state_dict())
    module.load_state_dict(checkpoint["state_dict"])
