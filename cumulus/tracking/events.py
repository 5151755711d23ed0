"""A run's event log: JSON lines, in one file for each writer, so that writers on different nodes need no lock."""

import copy
import heapq
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from cumulus.profiles.profile import Profile
from cumulus.storage.files import append_lines, decode_record, encode_record
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import fits

FORMAT_VERSION = 1
_METRICS_LINE = encode_record({"kind": "metrics"}, FORMAT_VERSION).rstrip(b"}\n")

Status = Literal["pending", "running", "preempted", "succeeded", "failed", "cancelled"]
Cursor = dict[str, int]
"""How many bytes of each writer's file have been read."""

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class Event:
    kind: str
    time: float
    attempt: int
    fields: dict[str, Any]
    writer: str = ""
    """The name of its file."""

    @property
    def fit(self) -> list[str] | None:
        """The key, the title and the settings of the fit that it belongs to."""
        return self.fields.get("fit")

    @property
    def is_by_script(self) -> bool:
        """Whether it stands for a call that the script made to MLflow."""
        return "by_script" in self.fields

    @property
    def is_moment(self) -> bool:
        """Whether it has a message for the run's timeline."""
        return self.kind in ("status", "note", "saved")


class EventLog:
    """Appends events. A failure to write is reported once and never stops the training, or if `strict` is raised."""

    def __init__(self, folder: RunFolder, *, attempt: int = 0, writer: str | None = None, strict: bool = False) -> None:
        self._path = folder.events / f"{writer or uuid.uuid4().hex[:12]}.jsonl"
        self._attempt, self._strict = attempt, strict
        self._warned = False
        self._fit: fits.TrackedFit | None = None
        self._marks: dict[str, object] = {}

    def of_fit(self, key: str, title: str) -> "EventLog":
        """A log whose parameters, metrics and tags belong to one fit. If a run has several, each is a child run.

        `key` is the same in every attempt and process, and differs between fits. `title` is for people.
        """
        return self._of(fits.in_this_process.begin(key, title))

    def of_script(self, fit: fits.TrackedFit | None) -> "EventLog":
        """A log for the script's own calls to MLflow, about one fit or about the whole run."""
        return self._of(fit, by_script=True)

    def _of(self, fit: fits.TrackedFit | None, **marks: object) -> "EventLog":
        log = copy.copy(self)
        log._fit, log._marks = fit, {"fit": [fit.key, fit.title, fit.settings], **marks} if fit else marks
        return log

    def ended(self, status: Status) -> None:
        """This log's fit is over. Until then, its child run shows the status of the whole run."""
        if self._fit is not None:
            self._fit.is_running = False
            self.append("ended", status=status)

    def params(self, values: Mapping[str, object]) -> None:
        self.append("params", values={str(key): str(value) for key, value in values.items()})

    def tags(self, values: Mapping[str, object]) -> None:
        self.append("tags", values={str(key): str(value) for key, value in values.items()})

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self.append("metrics", values={str(key): float(value) for key, value in values.items()}, step=int(step))

    def status(self, status: Status, message: str) -> None:
        self.append("status", status=status, message=message)

    def note(self, message: str) -> None:
        """A line for the run's timeline, such as where it resumed."""
        self.append("note", message=message)

    def saved(self, what: str, checksum: int | None = None) -> None:
        """A checkpoint has been committed. `what` is such as "step 40". If it names no place, `checksum` tells one."""
        self.append("saved", message=f"saved {what}", checksum=checksum)

    def profile(self, profile: Profile) -> None:
        """A later profile with the same id replaces an earlier one."""
        self.append("profile", profile=profile.to_dict())

    def artifact(self, name: str) -> None:
        """Ship this file or folder, named relative to the artifacts folder, now and whatever its size."""
        self.append("artifact", name=name)

    def folder(self, name: str, prefix: str) -> None:
        """Like `artifact`, but the folder's content goes to this log's fit, and under `prefix` instead of `name`."""
        self.append("folder", name=name, prefix=prefix)

    def append(self, kind: str, **fields: Any) -> None:
        record = {"kind": kind, "time": time.time(), "attempt": self._attempt, **self._marks, **fields}
        try:
            append_lines(self._path, encode_record(record, FORMAT_VERSION))
        except OSError as error:
            if self._strict:
                raise
            if not self._warned:
                self._warned = True
                logger.warning("Cannot write to %s (%s), so MLflow will miss some events.", self._path, error)


def read_events(
    folder: RunFolder, cursor: Cursor | None = None, *, metrics: bool = True, until: Cursor | None = None
) -> Iterator[Event]:
    """The events after `cursor` and up to `until`, in order of time. The cursor moves past each one as it is yielded.

    Metrics are nearly all of a long log. Those who do without them are spared parsing them.
    """
    cursor = {} if cursor is None else cursor
    files = [_read_file(path, cursor.get(path.name, 0), metrics) for path in sorted(folder.events.glob("*.jsonl"))]
    if until is not None:
        files = [takewhile(lambda entry: entry[1] <= until.get(entry[0].writer, 0), file) for file in files]
    for event, offset in heapq.merge(*files, key=lambda entry: entry[0].time):
        cursor[event.writer] = offset
        yield event


def has_saved(folder: RunFolder, attempt: int) -> bool:
    return any(event.kind == "saved" and event.attempt == attempt for event in read_events(folder, metrics=False))


def read_profiles(folder: RunFolder) -> list[Profile]:
    """The last word of each rank of each attempt."""
    events = read_events(folder, metrics=False)
    found = [Profile.from_dict(event.fields["profile"]) for event in events if event.kind == "profile"]
    return list({profile.id: profile for profile in found}.values())


def _read_file(path: Path, offset: int, metrics: bool) -> Iterator[tuple[Event, int]]:
    # In blocks, closing the file in between: a job that ran for many attempts has more files than may be open at once.
    while True:
        with path.open("rb") as stream:
            stream.seek(offset)
            lines = stream.readlines(2**18)
        if not lines:
            return
        for line in lines:
            if not line.endswith(b"\n"):
                return  # Still being written.
            offset += len(line)
            if not metrics and line.startswith(_METRICS_LINE):
                continue
            try:
                fields = decode_record(line, FORMAT_VERSION, path)
                event = Event(_kind(fields), fields.pop("time"), fields.pop("attempt"), fields, path.name)
            except (ValueError, KeyError):
                continue  # Its writer was killed part-way.
            yield event, offset


def _kind(fields: dict[str, Any]) -> str:
    """Release 0.1.0, which a job's image may still hold, writes a save as a note."""
    kind: str = fields.pop("kind")
    return "saved" if kind == "note" and fields["message"].startswith(("saved step ", "saved the state")) else kind
