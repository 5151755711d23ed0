"""A job's story and its measured memory, read from its event log."""

from dataclasses import dataclass

from cumulus.profiles.profile import Profile
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import Cursor, read_events, read_profiles


@dataclass(frozen=True)
class Moment:
    time: float
    attempt: int
    status: str | None
    """None for what happened within an attempt, such as a save."""
    message: str


def read_timeline(folder: RunFolder, cursor: Cursor | None = None) -> list[Moment]:
    return [
        Moment(event.time, event.attempt, event.fields.get("status"), event.fields["message"])
        for event in read_events(folder, cursor, metrics=False)
        if event.is_moment
    ]


def measured_peaks(folder: RunFolder) -> dict[str, int]:
    """The highest of any rank in any attempt, under an estimate's names. Empty unless it ran on a real GPU."""
    return _highest([profile for profile in read_profiles(folder) if not profile.is_stand_in])


def stand_in_peaks(folder: RunFolder) -> dict[str, int]:
    """The same for attempts on a stand-in GPU, whose figures are no measurements."""
    return _highest([profile for profile in read_profiles(folder) if profile.is_stand_in])


def _highest(profiles: list[Profile]) -> dict[str, int]:
    names = ("allocated_bytes", "reserved_bytes", "device_bytes")
    peaks = {name: max((getattr(profile, name) or 0 for profile in profiles), default=0) for name in names}
    return {name: size for name, size in peaks.items() if size}
