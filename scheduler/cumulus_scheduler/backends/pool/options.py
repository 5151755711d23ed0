"""What the settings can say about a pool."""

import re
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path

from cumulus.errors import InputError
from cumulus_scheduler.backends.local.options import LocalSettings
from cumulus_scheduler.options import option

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY, _CLOCK = "|".join(_DAYS), r"(?:[01]?\d|2[0-3]):[0-5]\d"
_PERIOD = re.compile(rf"(?:({_DAY})(?:-({_DAY}))?)? ?(?:({_CLOCK})-({_CLOCK}|24:00))?")


@dataclass(frozen=True, kw_only=True)
class PoolSettings(LocalSettings):
    pool_hours: list[str] = option([], "When a worker takes jobs, such as '19:00-08:00,sat-sun'. Empty is always.")
    pool_keyboard: bool | None = option(
        None, "Whether typing on a worker ends its jobs; by default yes, unless its GPUs are simulated."
    )
    pool_folder: str = option("/var/tmp", "Where a worker's jobs run. Give every worker the same.", pattern="^/")
    pool_lost_seconds: float = option(120.0, "Seconds of silence after which the head gives a worker up.", ge=5)

    @property
    def job_parent(self) -> Path:
        return Path(self.pool_folder)

    def check(self) -> None:
        super().check()
        self.lends_at(datetime.now())

    def lends_at(self, moment: datetime) -> bool:
        """By `pool_hours`. A period that passes midnight belongs to the day on which it begins."""
        matches = [_covers(period, moment) for period in self.pool_hours]
        return any(matches) or not matches


def _covers(period: str, moment: datetime) -> bool:
    if not (found := _PERIOD.fullmatch(" ".join(period.lower().split()))) or not any(found.groups()):
        raise InputError(
            "pool_hours", period, "is not a period", "Write '19:00-08:00', 'sat-sun' or 'fri 12:00-24:00'."
        )
    first_day, last_day = _DAYS.index(found[1] or "mon"), _DAYS.index(found[2] or found[1] or "sun")
    start, end = _clock(found[3] or "0:00"), _clock(found[4] or "0:00")
    began_yesterday = moment.time() < start
    is_in_hours = start <= moment.time() < end if start < end else not end <= moment.time() < start
    return is_in_hours and (moment.weekday() - began_yesterday - first_day) % 7 <= (last_day - first_day) % 7


def _clock(text: str) -> time:
    hour, minute = map(int, text.split(":"))
    return time(hour % 24, minute)
