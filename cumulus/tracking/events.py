"""A run's event log: JSON lines, in one file for each writer, so that writers on different nodes need no lock."""

import copy
import heapq
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cumulus.profiles.profile import Profile
from cumulus.storage.files import append_lines, decode_record, encode_record
from cumulus.storage.run_folder import RunFolder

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
        self._fit: dict[str, object] = {}

    def of_fit(self, key: str, title: str) -> "EventLog":
        """A log whose parameters, metrics and tags belong to one fit. If a run has several, each is a child run.

        `key` is the same in every attempt and process, and differs between fits. `title` is for people.
        """
        log = copy.copy(self)
        log._fit = {"fit": [key, title]}
        return log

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

    def saved(self, what: str) -> None:
        """A checkpoint has been committed. `what` is such as "step 40"."""
        self.append("saved", message=f"saved {what}")

    def profile(self, profile: Profile) -> None:
        """A later profile with the same id replaces an earlier one."""
        self.append("profile", profile=profile.to_dict())

    def artifact(self, name: str) -> None:
        """Ship this file or folder, named relative to the artifacts folder, now and whatever its size."""
        self.append("artifact", name=name)

    def append(self, kind: str, **fields: Any) -> None:
        record = {"kind": kind, "time": time.time(), "attempt": self._attempt, **self._fit, **fields}
        try:
            append_lines(self._path, encode_record(record, FORMAT_VERSION))
        except OSError as error:
            if self._strict:
                raise
            if not self._warned:
                self._warned = True
                logger.warning("Cannot write to %s (%s), so MLflow will miss some events.", self._path, error)


def read_events(folder: RunFolder, cursor: Cursor | None = None, *, metrics: bool = True) -> Iterator[Event]:
    """The events after `cursor`, in order of time. The cursor moves past each one as it is yielded.

    Metrics are nearly all of a long log. Those who do without them are spared parsing them.
    """
    cursor = {} if cursor is None else cursor
    files = [_read_file(path, cursor.get(path.name, 0), metrics) for path in sorted(folder.events.glob("*.jsonl"))]
    for event, name, offset in heapq.merge(*files, key=lambda entry: entry[0].time):
        cursor[name] = offset
        yield event


def has_saved(folder: RunFolder, attempt: int) -> bool:
    return any(event.kind == "saved" and event.attempt == attempt for event in read_events(folder, metrics=False))


def read_profiles(folder: RunFolder) -> list[Profile]:
    """The last word of each rank of each attempt."""
    events = read_events(folder, metrics=False)
    found = [Profile.from_dict(event.fields["profile"]) for event in events if event.kind == "profile"]
    return list({profile.id: profile for profile in found}.values())


def _read_file(path: Path, offset: int, metrics: bool) -> Iterator[tuple[Event, str, int]]:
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
                event = Event(_kind(fields), fields.pop("time"), fields.pop("attempt"), fields)
            except (ValueError, KeyError):
                continue  # Its writer was killed part-way.
            yield event, path.name, offset


def _kind(fields: dict[str, Any]) -> str:
    """Release 0.1.0, which a job's image may still hold, writes a save as a note."""
    kind: str = fields.pop("kind")
    return "saved" if kind == "note" and fields["message"].startswith(("saved step ", "saved the state")) else kind
