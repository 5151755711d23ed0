"""Files to and from the head, carried by HTCondor jobs that never run.

A letter is spooled to the head, where the placer reads it. A window's output is files in its owner's folder there.
Both are made by the sender, so they work from behind NAT, and HTCondor vouches for who that is.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError
from cumulus_scheduler.backends.pool.condor import Head
from cumulus_scheduler.backends.pool.packs import read_compressed, write_compressed

LETTER = "letter"
_NAMES_IN_A_WINDOW = 100


def send(head: Head, folder: Path, kind: str, **fields: Any) -> str:
    """With all that is in `folder`. Returns the letter's id, once the head has all of it."""
    letter_id = uuid.uuid4().hex
    write_compressed(folder / LETTER, {"id": letter_id, "kind": kind, "fields": fields, "sizes": _sizes(folder)})
    names = ",".join(path.name for path in folder.iterdir())
    description = {"should_transfer_files": "YES", "transfer_input_files": names, "MY.CumulusLetter": "true"}
    head.submit(description, "-spool", folder=folder)
    return letter_id


def has_arrived(folder: Path) -> bool:
    """HTCondor says so only a second later."""
    with suppress(CumulusError, OSError):
        return bool(read_compressed(folder / LETTER).get("sizes") == _sizes(folder))
    return False


def _sizes(folder: Path) -> dict[str, int]:
    return {f"{path.parent.name}/{path.name}": path.stat().st_size for path in folder.glob("*/*")}


def receive(head: Head, names: Sequence[str], folder: Path) -> None:
    """Copy these files and folders into `folder`, each under the last part of its name."""
    for first in range(0, len(names), _NAMES_IN_A_WINDOW):
        description = {
            "should_transfer_files": "YES",
            "transfer_output_files": ",".join(names[first : first + _NAMES_IN_A_WINDOW]),
            "hold": "true",
            "MY.SUBMIT_Iwd": '"."',
        }
        head.act("condor_transfer_data", [head.submit(description, folder=folder)], cwd=folder, timeout=None)
