"""Times as people and spreadsheets write them."""

import re
import time
from contextlib import suppress
from datetime import datetime, timezone

from cumulus.errors import InputError

_LONGEST = 64
_FIX = "Write it like 2025-03-31T14:00:00Z, or leave it empty."


def read_time(name: str, value: object) -> float:
    """Seconds since 1970, or a whole date in UTC unless it says otherwise."""
    if re.fullmatch(r"\d{9,10}(\.\d*)?", text := str(value).strip()):
        return float(text)
    with suppress(ValueError, OverflowError):
        moments = _readings(text)
        times = {moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() for moment in moments}
        if len(times) == 1 and 0 <= min(times) < 2 * time.time():
            return times.pop()
    raise InputError(name, value, "is not a time, or could be two", _FIX)


def _readings(text: str) -> list[datetime]:
    """With the day first and with the month first, and with two different fillings for what it leaves out."""
    with suppress(ValueError):  # What `export` writes needs no second reading.
        return [datetime.fromisoformat(text.replace("Z", "+00:00"))]
    from dateutil.parser import parse

    if len(text) > _LONGEST or not re.search(r"\d{4}", text):
        return []
    can_swap = not re.match(r"\d{4}", text)
    return [
        parse(text, default=datetime(2000, 1, 1), tzinfos=_offset),
        parse(text, default=datetime(2004, 3, 2), tzinfos=_offset, dayfirst=can_swap),
    ]


def _offset(zone: str | None, seconds: int | None) -> int | None:
    if zone not in (None, "UTC") and (seconds is None or seconds):
        raise ValueError(f"{zone} may be any of several zones.")
    return seconds
