"""The checkpoints that standalone runs have left in CUMULUS_HOME: listing them, and deleting those that are spent."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Literal

from cumulus.errors import CumulusError
from cumulus.runs.standalone.script import is_script_unfinished
from cumulus.runs.standalone.slots import Slot, choosing_lock, read_slots
from cumulus.storage.checkpoints import CheckpointStore
from cumulus.storage.home import Home
from cumulus.storage.locations import Location
from cumulus.storage.run_folder import RunFolder

RunState = Literal["running", "resumable", "finished", "replaced"]
"""A replaced run was unfinished when its command was told to start afresh."""

logger = logging.getLogger("cumulus")


@dataclass(frozen=True, kw_only=True)
class KeptRun:
    run_id: str
    script: str
    state: RunState
    folder: Path
    size_bytes: int
    spent_bytes: int
    """What no rerun would use and the script did not ask to keep for good."""
    saved_at: float


def kept_runs(home: Home) -> list[KeptRun]:
    """Every run that has a checkpoint in the home, oldest first."""
    if not home.checkpoints.is_dir():
        return []
    with choosing_lock(home):
        return _find(home)


def delete_spent(home: Home, *, saved_before: float, dry_run: bool = False) -> list[KeptRun]:
    """Delete the spent checkpoints of runs that last saved before that time, and return those runs as they were.

    Their records, events and artifacts stay.
    """
    if not home.checkpoints.is_dir():
        return []
    with choosing_lock(home):
        runs = [run for run in _find(home) if run.spent_bytes and run.saved_at <= saved_before]
        for run in () if dry_run else runs:
            for store in _stores(run.folder):
                for name in store.unpinned():
                    store.discard(name)
    return runs


def _find(home: Home) -> list[KeptRun]:
    runs: list[KeptRun] = []
    for command in home.checkpoints.iterdir():
        try:
            runs += _runs_of(home, command)
        except (CumulusError, OSError) as error:
            logger.warning("Leaving out %s: %s", command, error)
    return sorted(runs, key=lambda run: run.saved_at)


def _runs_of(home: Home, command: Path) -> Iterator[KeptRun]:
    found = read_slots(Location.parse("checkpoint folder", command)) if command.is_dir() else []
    replaced = {run_id for _, slot in found for run_id in slot.replaces}
    for location, slot in found:
        folder, state = Path(location.path), _state(home, slot, replaced)
        if not (files := dict(_files(folder))):
            continue
        stores = _stores(folder) if state in ("finished", "replaced") else []
        spent = {Path(store.location.path, name) for store in stores for name in store.unpinned()}
        yield KeptRun(
            run_id=slot.run_id,
            script=command.name.rpartition("-")[0],
            state=state,
            folder=folder,
            size_bytes=sum(size for size, _ in files.values()),
            spent_bytes=sum(size for path, (size, _) in files.items() if not spent.isdisjoint(path.parents)),
            saved_at=max(changed for _, changed in files.values()),
        )


def _state(home: Home, slot: Slot, replaced: set[str]) -> RunState:
    if slot.is_running(home):
        return "running"
    if slot.run_id in replaced:
        return "replaced"
    is_over = slot.finished and not is_script_unfinished(home, RunFolder(home.runs / slot.run_id))
    return "finished" if is_over else "resumable"


def _stores(folder: Path) -> list[CheckpointStore]:
    return [CheckpointStore(str(path)) for path in folder.iterdir() if path.is_dir()]


def _files(folder: Path) -> Iterator[tuple[Path, tuple[int, float]]]:
    """The size and the time of each file of each checkpoint of each store."""
    for path in folder.glob("*/*/**/*"):
        try:
            status = path.stat()
        except FileNotFoundError:  # A running run has just pruned it.
            continue
        if S_ISREG(status.st_mode):
            yield path, (status.st_size, status.st_mtime)
