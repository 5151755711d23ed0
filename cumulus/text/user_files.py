"""Reading a file that a person wrote, however their editor saved it."""

import io
import json
from pathlib import Path

from cumulus.errors import InputError
from cumulus.units import MIB, format_size


def read_user_text(path: Path, *, limit_bytes: int = MIB, errors: str = "strict", name: str = "file") -> str:
    """UTF-8, or UTF-16 as PowerShell and Excel write it. `name` is what an error calls the file."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(name, str(path), f"cannot be read ({error.strerror})", "Check the path.") from None
    if len(data) > limit_bytes:
        problem = f"is larger than {format_size(limit_bytes)}"
        raise InputError(name, str(path), problem, "Check that it is the file you mean.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        raise InputError(name, str(path), f"is not UTF-8 (byte {error.start})", "Save it as UTF-8.") from None
