"""A checkpoint as files in the store: the framework's own dictionary, with ours under one key."""

from collections.abc import Mapping
from typing import IO, Any

from cumulus.storage import snapshot
from cumulus.storage.files import check_format

MAIN_FILE = "checkpoint.ckpt"
KEY = "cumulus"
"""Where a checkpoint holds what the framework's own lacks."""
OWN_FILES = "cumulus_files"
"""Where a checkpoint holds the files that each rank writes in another library's format."""
FORMAT_VERSION = 1


def check_version(checkpoint: Mapping[str, Any], where: str) -> None:
    if KEY in checkpoint:
        check_format(checkpoint[KEY].get("format_version"), FORMAT_VERSION, where)


def write(checkpoint: Mapping[str, Any], stream: IO[bytes]) -> None:
    snapshot.dump(checkpoint, stream, "torch")
