"""Sizes as people write and read them. Inside Cumulus a size is always a number of bytes."""

import re

from cumulus.errors import InputError

MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(?P<number>\d{1,18}(?:\.\d{1,18})?) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?", re.IGNORECASE)


def parse_size(name: str, value: object) -> int:
    """Bytes in a size such as "16Gi" (powers of 1024), "16G" (powers of 1000) or a plain count of bytes."""
    fix = "Write a positive number and a unit, such as '16Gi', '512Mi' or '16GB'."
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise InputError(name, value, "is not a size", fix)
    power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    size = round(float(match["number"]) * (1024 if match["binary"] else 1000) ** power)
    if size < MIB:
        raise InputError(name, value, f"is only {size} bytes", fix)
    return int(size)


def format_size(size_bytes: float) -> str:
    """A size for reading, in binary units."""
    for unit, scale, digits in (("GiB", GIB, 1), ("MiB", MIB, 0), ("KiB", 1024, 0)):
        if abs(size_bytes) >= scale:
            return f"{size_bytes / scale:,.{digits}f} {unit}"
    return f"{size_bytes:.0f} B"
