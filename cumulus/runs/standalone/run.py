"""Finding the interrupted run that a command should resume."""

import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from cumulus.errors import InputError
from cumulus.process.ranks import global_rank, launch_id
from cumulus.runs.attempt import Attempt
from cumulus.runs.standalone.aftermath import aftermath
from cumulus.runs.standalone.last_run import LastRun
from cumulus.runs.standalone.script import Script, slurm_restarts
from cumulus.runs.standalone.slots import Slot, choosing_lock, read_slots, slot_numbers
from cumulus.storage.home import Home
from cumulus.storage.locations import Location
from cumulus.storage.locks import ProcessLock
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.destination import Destination
from cumulus.tracking.ending import note_exit
from cumulus.tracking.events import Status
from cumulus.tracking.naming import hydra_overrides, run_name, settings_in, short_id
from cumulus.tracking.outbox import follow
from cumulus.tracking.source import git_tags, source_tags

# Hydra, for one, moves each run into a new folder.
_STARTED_IN = Path.cwd()
_given_runs: set[str | None] = set()


class StandaloneRun:
    """The newest unfinished run of this command that nobody is running, or else a new one.

    Runs are the same if their script, arguments, working folder, array task, `label` and `traits` are. Every rank of
    a distributed launch may open it on its own, and all get the same `attempt`, unless one opens it `alone` for all.
    A finished run is resumed too if `script` is the rerun of an execution that was cut short after it.
    `resumable` has the last word on each such run, and is told whether it finished.
    """

    def __init__(
        self,
        label: Mapping[str, object],
        traits: Mapping[str, object] | None = None,
        *,
        root: "str | os.PathLike[str] | None" = None,
        resume: bool = True,
        alone: bool = False,
        script: Script | None = None,
        resumable: Callable[[Attempt, bool], bool] = lambda *_: True,
    ) -> None:
        self._launch_id, self._resumable = None if alone else launch_id(), resumable
        self._script, self._had_finished = script, False
        self._mark: ProcessLock | None = None
        self._home = Home.locate().create()
        for private in (self._home.runs, self._home.checkpoints):  # The user may have made the home, open to all.
            private.mkdir(mode=0o700, exist_ok=True)
        traits = traits or {}
        file, command, folder = _whereabouts(root)
        slots = folder / _name(file, [*command, {**label, **traits}])
        self._last = LastRun(self._home, _name(file, [*command, label, folder.url]))
        # Slurm repeats the command as it was, and a request to start fresh was meant for the first time only.
        resume = (resume and _resume_allowed()) or slurm_restarts() > 0
        with choosing_lock(self._home), slots.must_be_writable("checkpoint folder"):
            self._location, self._slot = self._choose(slots, resume)
            self._slot.write(self._location)
            if resume and self._slot.attempt == 1:
                self._last.explain_new_run(traits)
            if traits:
                self._last.remember(self._location, traits)
            self._presence = self._slot.presence_lock(self._home)
            self._presence.acquire(shared=True)
        self.attempt = self._attempt_of(self._location, self._slot)
        self._following: ProcessLock | None = None
        if alone or global_rank() == 0:
            aftermath.end()
            self._announce()
            self._following = follow(self._home, self.attempt.folder)

    def _announce(self) -> None:
        attempt, (file, arguments) = self.attempt, _command()
        name = run_name(file.stem, short_id(attempt.run_id), settings_in(hydra_overrides() or arguments))
        # Of a script's fits the first gets the run in MLFLOW_RUN_ID, and the others become children of that.
        is_nested = (given := os.environ.get("MLFLOW_RUN_ID")) in _given_runs
        _given_runs.add(given)
        destination = Destination.from_environment(os.environ, name=name)
        destination.in_given_run(os.environ, is_nested=is_nested).save_once(attempt.folder)
        # A console script lies where it was installed, and a notebook nowhere.
        git = git_tags(file.parent, [file]) if file.suffix == ".py" else git_tags(_STARTED_IN, [])
        attempt.events.tags({**source_tags(str(file)), **git})
        note_exit(attempt.folder)
        attempt.events.status("running", f"attempt {attempt.number} started")

    def begin(self) -> None:
        """From now until it succeeds, the script counts as unfinished."""
        if self._script is not None:
            self._script.is_catching_up = self._had_finished
            self._mark = self._script.enter(self._home, self.attempt.folder)

    def close(self, status: Status, message: str) -> None:
        """End this attempt. Unless it succeeded, running the command again resumes the run."""
        if self._following is not None:
            if status == "succeeded":
                self._slot = replace(self._slot, finished=True)
                self._slot.write(self._location)
                self._last.forget()
            self.attempt.events.status(status, message)
            if status == "succeeded":
                aftermath.watch(self.attempt, self._following)
            else:
                self._following.release()
            self._following = None
        if self._mark is not None:
            if status == "succeeded":
                self._mark.path.unlink(missing_ok=True)
            self._mark.release()
            self._mark = None
        self._presence.release()

    def _choose(self, slots: Location, resume: bool) -> tuple[Location, Slot]:
        found = read_slots(slots)
        idle = []
        for location, slot in found:
            if not slot.is_running(self._home):
                idle.append((location, slot))
            elif slot.launch_id is not None and slot.launch_id == self._launch_id and not slot.finished:
                return location, slot
        given_up = {run_id for _, slot in found for run_id in slot.replaces}
        passed_over = []
        for location, slot in idle:
            if slot.run_id in given_up or not self._may_resume(location, slot):
                continue
            if resume:
                self._had_finished = slot.finished
                return location, replace(slot, attempt=slot.attempt + 1, finished=False, launch_id=self._launch_id)
            passed_over.append(slot.run_id)
        fresh = Slot(run_id=uuid.uuid4().hex[:16], attempt=1, launch_id=self._launch_id, replaces=passed_over)
        return slots / str(max(slot_numbers(slots), default=0) + 1), fresh

    def _may_resume(self, location: Location, slot: Slot) -> bool:
        attempt = self._attempt_of(location, slot)
        if slot.finished and not (self._script and self._script.takes_over(self._home, attempt.folder)):
            return False
        return self._resumable(attempt, slot.finished)

    def _attempt_of(self, location: Location, slot: Slot) -> Attempt:
        return Attempt(
            folder=RunFolder(self._home.runs / slot.run_id), number=slot.attempt, checkpoint_url=location.address
        )


def has_runs(label: Mapping[str, object], traits: Mapping[str, object], root: str | None) -> bool:
    """Whether this command has ever opened a `StandaloneRun` with these."""
    file, command, folder = _whereabouts(root)
    slots = folder / _name(file, [*command, {**label, **traits}])
    with slots.must_be_writable("checkpoint folder"):
        return bool(slot_numbers(slots))


def _whereabouts(root: "str | os.PathLike[str] | None") -> tuple[Path, list[object], Location]:
    """The script, what tells its command from others, and the folder of all commands."""
    file, arguments = _command()
    # A named folder may be reached from another machine, where the same script has another path.
    place = [str(file), str(_STARTED_IN)] if root is None else [file.name]
    command: list[object] = [place, arguments, os.environ.get("SLURM_ARRAY_TASK_ID")]
    return file, command, Location.parse("checkpoint folder", root or Home.locate().checkpoints)


def _name(script: Path, facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
    stem = re.sub(r"[^\w-]", "_", script.stem)[:40]
    return f"{stem}-{digest[:12]}"


def _command() -> tuple[Path, list[str]]:
    # A notebook's arguments name its kernel, which is a new one after every restart.
    if "ipykernel" in sys.modules or not sys.argv:
        return Path("interactive"), []
    script = _STARTED_IN / sys.argv[0]
    return script.resolve() if script.is_file() else Path("interactive"), sys.argv[1:]


def _resume_allowed() -> bool:
    value = os.environ.get("CUMULUS_RESUME", "").strip().lower()
    if value not in ("", "1", "true", "yes", "0", "false", "no"):
        raise InputError("CUMULUS_RESUME", value, "is neither on nor off", "Use 1 or 0.")
    return value not in ("0", "false", "no")
