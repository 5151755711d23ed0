"""Telling the user why a command that was interrupted starts a new run, as a time stamp in its settings makes it."""

import json
import logging
from collections.abc import Mapping

from cumulus.runs.standalone.slots import read_slot
from cumulus.storage.checkpoints import CheckpointStore
from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locations import Location

FORMAT_VERSION = 1

logger = logging.getLogger("cumulus")


class LastRun:
    """The run that a command last began, until that succeeds."""

    def __init__(self, home: Home, command: str) -> None:
        self._home = home
        self._path = home.runs / f"{command}.last"

    def explain_new_run(self, traits: Mapping[str, object]) -> None:
        """Call it under `choosing_lock`."""
        if (record := read_record(self._path, FORMAT_VERSION)) is None:
            return
        changed = [name for name, text in _as_text(traits).items() if record["traits"].get(name) != text]
        location = Location.parse("checkpoint folder", record["location"])
        if not changed or (slot := read_slot(location)) is None or slot.finished or slot.is_running(self._home):
            return
        if any(CheckpointStore((location / name).address).committed() for name in location.names()):
            logger.warning(
                "Starting a new run. The interrupted one in %s is kept, and differs in its %s.",
                location.url,
                " and ".join(changed),
            )

    def remember(self, location: Location, traits: Mapping[str, object]) -> None:
        write_record(self._path, {"location": location.address, "traits": _as_text(traits)}, FORMAT_VERSION)

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)


def _as_text(traits: Mapping[str, object]) -> dict[str, str]:
    return {name: json.dumps(value, sort_keys=True, default=str) for name, value in traits.items()}
