"""Reading a file that a person wrote, however their editor saved it."""

import codecs
from pathlib import Path

from cumulus.errors import InputError
from cumulus.units import MIB, format_size


def read_user_text(path: Path, *, limit_bytes: int = MIB) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(limit_bytes + 1)
    except OSError as error:
        raise InputError("file", str(path), f"cannot be read ({error.strerror})", "Check the path.") from None
    if len(data) > limit_bytes:
        problem = f"is larger than {format_size(limit_bytes)}"
        raise InputError("file", str(path), problem, "Check that it is the file you mean.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("file", str(path), f"is not UTF-8 (byte {error.start})", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
