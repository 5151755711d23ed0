"""A Lightning checkpoint as files in the store."""

from collections.abc import Mapping
from typing import IO, Any

from cumulus import snapshot
from cumulus.files import check_format

MAIN_FILE = "checkpoint.ckpt"
KEY = "cumulus"
"""Where a checkpoint holds what Lightning's own lacks."""
FORMAT_VERSION = 1


def check_version(checkpoint: Mapping[str, Any], where: str) -> None:
    if KEY in checkpoint:
        check_format(checkpoint[KEY].get("format_version"), FORMAT_VERSION, where)


def write(checkpoint: Mapping[str, Any], stream: IO[bytes]) -> None:
    snapshot.dump(checkpoint, stream, "torch")
