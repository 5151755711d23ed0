"""`CumulusCheckpointIO`: safe writes for `ModelCheckpoint` and `trainer.save_checkpoint`."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from cumulus.errors import InputError
from cumulus.storage.checkpoints import CheckpointStore
from cumulus.storage.locations import Location
from cumulus.training.saving import shards
from cumulus.training.saving.background import Background
from cumulus.training.saving.files import MAIN_FILE, OWN_FILES, check_version, write


class CumulusCheckpointIO(CheckpointIO):
    """Streams a checkpoint to its path, which holds either the old file or the new one whenever the process dies.

    With `background`, a save returns once the state is copied to host memory, and the file appears later.
    Loading also accepts a folder of `CumulusCallback`'s checkpoints, and takes the newest that is undamaged.
    """

    def __init__(self, *, background: bool = False) -> None:
        self._in_background = background
        self._background = Background()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: "str | os.PathLike[str]", storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InputError("storage_options", storage_options, "is not supported", "Configure fsspec instead.")
        target = Location.parse("checkpoint path", path)
        if self._in_background:
            copy = self._background.copy(checkpoint)
            self._background.start(lambda: write_whole(copy, target))
        else:
            write_whole(checkpoint, target)

    def load_checkpoint(
        self, path: "str | os.PathLike[str]", map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._background.wait()
        file = main_file(path)
        with file.open("rb") as stream:
            checkpoint = torch.load(stream, map_location=map_location or "cpu", weights_only=weights_only)
        check_version(checkpoint, file.url)
        folder = file.parent
        if OWN_FILES in checkpoint:
            fix = "Get its weights with DeepSpeed's zero_to_fp32, and give that this folder's name as the tag."
            raise InputError("checkpoint", folder.url, "is in DeepSpeed's format", fix)
        return shards.filled(checkpoint, folder, trusted=weights_only is False)

    def remove_checkpoint(self, path: "str | os.PathLike[str]") -> None:
        # ModelCheckpoint removes the old file right after saving the new one, which must be on disk by then.
        target = Location.parse("checkpoint path", path)
        if self._in_background:
            self._background.then(target.remove)
        else:
            target.remove()

    def teardown(self) -> None:
        self._background.wait()
        self._background.release()


def write_whole(checkpoint: dict[str, Any], target: Location) -> None:
    with target.replacing() as stream:
        write(checkpoint, stream)


def main_file(path: "str | os.PathLike[str]") -> Location:
    """The file that `path` stands for: itself, or that of one checkpoint's folder, or the newest in a store."""
    location = Location.parse("checkpoint path", path)
    if not location.filesystem.isdir(location.path):
        return location
    if MAIN_FILE in location.names():
        return location / MAIN_FILE
    if (newest := CheckpointStore(location.address).latest()) is None:
        raise InputError("checkpoint path", location.url, "holds no checkpoint", f"Name a {MAIN_FILE} or its folder.")
    return newest.location / MAIN_FILE
