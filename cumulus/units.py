"""Sizes and durations as people write and read them. Inside Cumulus they are always bytes and seconds."""

import re

from cumulus.errors import InputError

MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(?P<number>\d{1,18}(?:\.\d{1,18})?)\s?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,6}):(\d\d):(\d\d)")
_SPAN = re.compile("".join(rf"(?:(\d{{1,9}}(?:\.\d{{1,9}})?) ?{unit} ?)?" for unit in ("d", "h", "m(?:in)?", "s")))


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


def parse_duration(name: str, value: str | float) -> float:
    """Seconds in "90m", "1h30m", "2d", "1-12:00:00" or a number of seconds.

    Text needs a unit, because a bare "30" means minutes to a Slurm user and seconds to others.
    """
    seconds = value
    if isinstance(seconds, str):
        match = _CLOCK.fullmatch(seconds.strip()) or _SPAN.fullmatch(seconds.strip().lower())
        parts = match.groups("0") if match else ()
        seconds = sum(float(part) * scale for part, scale in zip(parts, (86400, 3600, 60, 1), strict=False))
    if not 0 < seconds < 10**10:
        raise InputError(name, value, "is not a duration", "Write it with a unit, such as '90m', '1h30m' or '2d'.")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """A duration for reading, in its two largest units."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {rest}s" if minutes else f"{rest}s"
