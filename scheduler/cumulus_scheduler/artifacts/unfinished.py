"""Telling a file that is whole from one that is still being written, or whose writer was killed."""

import json
import os
import stat
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".npz", ".zip")
_ZIP_START = b"PK\x03\x04"
_LONGEST_HEADER_BYTES = 100 * 2**20


def open_for_writing(names: Collection[str]) -> set[tuple[int, int]]:
    """The device and inode of each file with one of these base names that a process here has open for writing.

    Paths would not do: a process in a container sees the same file under another one.
    """
    found = set()
    for process in Path("/proc").glob("[0-9]*") if names else ():
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    # The link's own permissions show the mode that the file was opened in.
                    if link.readlink().name in names and link.lstat().st_mode & stat.S_IWUSR:
                        status = link.stat()
                        found.add((status.st_dev, status.st_ino))
    return found


def is_cut_short(file: Path) -> bool:
    """Whether a checkpoint ends before its format says it does. Only torch.save's and safetensors' can tell."""
    if file.suffix not in (*_TORCH_SUFFIXES, ".safetensors"):
        return False
    with file.open("rb") as stream:
        start = stream.read(8)
        if file.suffix != ".safetensors":
            # An empty .bin file may well be whole.
            return (not start and file.suffix != ".bin") or (start[:4] == _ZIP_START and not zipfile.is_zipfile(stream))
        size, header_bytes = os.fstat(stream.fileno()).st_size, int.from_bytes(start, "little")
        if header_bytes > _LONGEST_HEADER_BYTES:
            return False
        if size < 8 + header_bytes:
            return True
        try:
            tensors = json.loads(stream.read(header_bytes))
            ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
            return bool(size < 8 + header_bytes + max(ends, default=0))
        except (ValueError, LookupError, TypeError, AttributeError):
            return False
