"""The numbered folders of one command's runs. Each holds a run's checkpoint stores, and a record of the run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from cumulus.errors import CumulusError
from cumulus.storage.files import decode_record, encode_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locations import Location
from cumulus.storage.locks import ProcessLock

FORMAT_VERSION = 1
_RECORD = "run.json"


@dataclass(frozen=True)
class Slot:
    """Kept beside the checkpoints, so that another machine which sees them continues the same run."""

    run_id: str
    attempt: int = 0
    finished: bool = False
    launch_id: str | None = None
    replaces: Sequence[str] = ()
    """Runs that this one was told not to resume. They are kept, and never resumed."""

    def write(self, location: Location) -> None:
        record = location / _RECORD
        if record.local_path:
            write_record(record.local_path, asdict(self), FORMAT_VERSION)
        else:
            with record.open("wb") as stream:
                stream.write(encode_record(asdict(self), FORMAT_VERSION))

    def presence_lock(self, home: Home) -> ProcessLock:
        """Shared by the processes that are running it."""
        return ProcessLock(home.runs / self.run_id / "running.lock")

    def is_running(self, home: Home) -> bool:
        """Ask only under `choosing_lock`."""
        probe = self.presence_lock(home)
        if not probe.path.exists():
            return False
        free = probe.acquire()
        probe.release()
        return not free


def choosing_lock(home: Home) -> ProcessLock:
    """While it is held, no run starts or resumes."""
    return ProcessLock(home.runs / "choosing.lock")


def slot_numbers(command: Location) -> list[int]:
    """Newest first."""
    return sorted((int(name) for name in command.names() if name.isdecimal()), reverse=True)


def read_slots(command: Location) -> list[tuple[Location, Slot]]:
    """Newest first."""
    locations = (command / str(number) for number in slot_numbers(command))
    return [(location, slot) for location in locations if (slot := read_slot(location))]


def read_slot(location: Location) -> Slot | None:
    record = location / _RECORD
    try:
        with record.open("rb") as stream:
            return Slot(**decode_record(stream.read(), FORMAT_VERSION, record.url))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise CumulusError(f"{record.url} is damaged ({error}). Restore it or move its folder away.") from None
