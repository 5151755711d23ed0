"""Runs outside the scheduler: finding the interrupted one that a command should resume."""

import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cumulus.attempt import Attempt
from cumulus.errors import CumulusError, InputError
from cumulus.files import decode_record, encode_record, write_record
from cumulus.home import Home
from cumulus.locks import ProcessLock
from cumulus.ranks import global_rank, launch_id
from cumulus.run_folder import RunFolder
from cumulus.storage import Location
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import Status
from cumulus.tracking.outbox import follow

FORMAT_VERSION = 1
_RECORD = "run.json"
# Hydra, for one, moves each run into a new folder.
_STARTED_IN = Path.cwd()


@dataclass(frozen=True)
class _Slot:
    """Kept beside the checkpoints, so that another machine which sees them continues the same run."""

    run_id: str
    attempt: int = 0
    finished: bool = False
    launch_id: str | None = None
    replaces: Sequence[str] = ()
    """Runs that this one was told not to resume. They are kept, and never resumed."""


class StandaloneRun:
    """The newest unfinished run of this command that nobody is running, or else a new one.

    Runs are the same if their script, arguments, working folder, array task and `identity` are. Every rank of a
    distributed launch may open it on its own, and all get the same `attempt`, unless one opens it `alone` for all.
    `resumable` is asked about each earlier run, and told whether it finished. By default only unfinished ones are.
    """

    def __init__(
        self,
        identity: Mapping[str, object],
        *,
        root: "str | os.PathLike[str] | None" = None,
        resume: bool = True,
        alone: bool = False,
        resumable: Callable[[Attempt, bool], bool] = lambda _, finished: not finished,
    ) -> None:
        self._launch_id, self._resumable = None if alone else launch_id(), resumable
        self.had_finished = False
        self._home = Home.locate().create()
        for private in (self._home.runs, self._home.checkpoints):  # The user may have made the home, open to all.
            private.mkdir(mode=0o700, exist_ok=True)
        script, arguments = _command()
        # A named folder may be reached from another machine, where the same script has another path.
        place = [str(script), str(_STARTED_IN)] if root is None else [script.name]
        command = [place, arguments, os.environ.get("SLURM_ARRAY_TASK_ID"), identity]
        digest = hashlib.sha256(json.dumps(command, sort_keys=True, default=str).encode()).hexdigest()
        stem = re.sub(r"[^\w-]", "_", script.stem)[:40]
        slots = Location.parse("checkpoint folder", root or self._home.checkpoints) / f"{stem}-{digest[:12]}"
        # Slurm repeats the command as it was, and a request to start fresh was meant for the first time only.
        resume = (resume and _resume_allowed()) or slurm_restarts() > 0
        with ProcessLock(self._home.runs / "choosing.lock"), slots.must_be_writable("checkpoint folder"):
            self._location, self._slot = self._choose(slots, resume)
            self._write_slot()
            self._presence = self._presence_lock(self._slot)
            self._presence.acquire(shared=True)
        self.attempt = self._attempt_of(self._location, self._slot)
        folder = self.attempt.folder
        self._following: ProcessLock | None = None
        if alone or global_rank() == 0:
            Destination.from_environment(os.environ, name=script.stem).save_once(folder)
            self.attempt.events.status("running", f"attempt {self.attempt.number} started")
            self._following = follow(self._home, folder)

    def close(self, status: Status, message: str) -> None:
        """End this attempt. Unless it succeeded, running the command again resumes the run."""
        if self._following is not None:
            if status == "succeeded":
                self._slot = replace(self._slot, finished=True)
                self._write_slot()
            self.attempt.events.status(status, message)
            self._following.release()
            self._following = None
        self._presence.release()

    def _choose(self, slots: Location, resume: bool) -> tuple[Location, _Slot]:
        numbers = sorted((int(name) for name in slots.names() if name.isdecimal()), reverse=True)
        found = [(slots / str(number), slot) for number in numbers if (slot := _read_slot(slots / str(number)))]
        idle = []
        for location, slot in found:
            if not self._is_running(slot):
                idle.append((location, slot))
            elif slot.launch_id is not None and slot.launch_id == self._launch_id and not slot.finished:
                return location, slot
        given_up = {run_id for _, slot in found for run_id in slot.replaces}
        passed_over = []
        for location, slot in idle:
            if slot.run_id in given_up or not self._resumable(self._attempt_of(location, slot), slot.finished):
                continue
            if resume:
                self.had_finished = slot.finished
                return location, replace(slot, attempt=slot.attempt + 1, finished=False, launch_id=self._launch_id)
            passed_over.append(slot.run_id)
        fresh = _Slot(run_id=uuid.uuid4().hex[:16], attempt=1, launch_id=self._launch_id, replaces=passed_over)
        return slots / str(max(numbers, default=0) + 1), fresh

    def _attempt_of(self, location: Location, slot: _Slot) -> Attempt:
        return Attempt(
            folder=RunFolder(self._home.runs / slot.run_id), number=slot.attempt, checkpoint_url=location.url
        )

    def _presence_lock(self, slot: _Slot) -> ProcessLock:
        return ProcessLock(self._home.runs / slot.run_id / "running.lock")

    def _is_running(self, slot: _Slot) -> bool:
        probe = self._presence_lock(slot)
        if not probe.path.exists():
            return False
        free = probe.acquire()
        probe.release()
        return not free

    def _write_slot(self) -> None:
        record = self._location / _RECORD
        if record.local_path:
            write_record(record.local_path, asdict(self._slot), FORMAT_VERSION)
        else:
            with record.open("wb") as stream:
                stream.write(encode_record(asdict(self._slot), FORMAT_VERSION))


def _read_slot(location: Location) -> _Slot | None:
    record = location / _RECORD
    try:
        with record.open("rb") as stream:
            return _Slot(**decode_record(stream.read(), FORMAT_VERSION, record.url))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise CumulusError(f"{record.url} is damaged ({error}). Restore it or move its folder away.") from None


def _command() -> tuple[Path, list[str]]:
    # A notebook's arguments name its kernel, which is a new one after every restart.
    if "ipykernel" in sys.modules or not sys.argv:
        return Path("interactive"), []
    script = _STARTED_IN / sys.argv[0]
    return script.resolve() if script.is_file() else Path("interactive"), sys.argv[1:]


def slurm_restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _resume_allowed() -> bool:
    value = os.environ.get("CUMULUS_RESUME", "").strip().lower()
    if value not in ("", "1", "true", "yes", "0", "false", "no"):
        raise InputError("CUMULUS_RESUME", value, "is neither on nor off", "Use 1 or 0.")
    return value not in ("0", "false", "no")
