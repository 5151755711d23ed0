"""Bringing one MLflow run up to date with one run folder."""

import getpass
import hashlib
import re
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from cumulus.profiles.profile import is_stand_in
from cumulus.storage.files import PARTIAL_SUFFIX
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.description import MOST_MOMENTS, describe, moment
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import Event, read_events
from cumulus.tracking.mlflow_store import experiment_id
from cumulus.tracking.progress import Shipped, take_new_mark
from cumulus.tracking.vram_plot import draw_vram_timeline
from cumulus.units import GIB, MIB

RUN_TAG = "cumulus.run_id"
LARGEST_UNANNOUNCED_FILE_BYTES = 256 * MIB
"""Scripts keep whole checkpoints in their artifacts folder, and MLflow would hold a second copy of each."""

_DESCRIPTION_TAG = "mlflow.note.content"
_OURS_FROM_HERE = "[//]: # (Cumulus rewrites what follows. Your own notes can go above.)"
_LARGEST_STEP = 2**63 - 1
_METRICS_PER_BATCH = 5000
_LONGEST_KEY, _LONGEST_VALUE, _LONGEST_TAG = 250, 6000, 8000
_MLFLOW_STATUS = {
    "pending": "SCHEDULED",
    "running": "RUNNING",
    "preempted": "KILLED",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "cancelled": "KILLED",
}


class Shipment:
    """One pass. If it fails part-way, the next begins at the last batch that arrived."""

    def __init__(self, client: MlflowClient, home: Home, folder: RunFolder, destination: Destination) -> None:
        self._client, self._home, self._folder, self._destination = client, home, folder, destination
        self._progress = Shipped.load(folder)
        self._metrics: list[Metric] = []
        self._params: dict[str, str] = {}
        self._tags: dict[str, str] = {}
        self._new_status: Event | None = None

    def send(self) -> None:
        self._run_id = self._find_run()
        run = self._client.get_run(self._run_id)
        if run.info.lifecycle_stage == "deleted":
            return  # The user does not want it, and MLflow would refuse every write.
        self._own_words = run.data.tags.get(_DESCRIPTION_TAG, "").partition(_OURS_FROM_HERE)[0].rstrip()
        for event in read_events(self._folder, self._progress.cursor):
            self._take(event)
            if len(self._metrics) >= _METRICS_PER_BATCH:
                self._flush()
        self._flush()

    def _find_run(self) -> str:
        if self._progress.mlflow_run_id is None:
            experiment = experiment_id(self._client, self._home, self._destination.experiment)
            # It exists already if we were killed after making it, or if the run began on another machine.
            ours = f"tags.`{RUN_TAG}` = '{self._folder.run_id}'"
            found = None if take_new_mark(self._folder) else self._client.search_runs([experiment], ours, max_results=1)
            first = next(read_events(self._folder), None)
            run = (found[0] if found else None) or self._client.create_run(
                experiment,
                start_time=_milliseconds(first) if first else None,
                run_name=self._text(self._destination.name),
                tags={RUN_TAG: self._folder.run_id, **_user_tag()},
            )
            self._progress.params = {key: _digest(value) for key, value in run.data.params.items()}
            self._progress.mlflow_run_id = run.info.run_id
            self._progress.save(self._folder)
        return str(self._progress.mlflow_run_id)

    def _take(self, event: Event) -> None:
        fields = event.fields
        if event.is_moment:
            self._progress.moments.append(moment(event, self._text(fields["message"])))
            del self._progress.moments[:-MOST_MOMENTS]
        if event.kind == "metrics":
            self._take_metrics(event)
        elif event.kind == "params":
            self._take_params(fields["values"])
        elif event.kind == "tags":
            self._tags.update({self._key(key): self._text(value) for key, value in fields["values"].items()})
        elif event.kind == "profile":
            self._take_profile(event, fields["profile"])
        elif event.kind == "artifact":
            self._progress.announced.append(fields["name"])
        elif event.kind == "status":
            self._new_status = event
            self._progress.files_due |= fields["status"] != "running"
            self._tags["cumulus.status"] = fields["status"]
            self._tags["cumulus.reason"] = self._text(fields["message"])
            self._tags["cumulus.attempts"] = str(event.attempt)

    def _take_metrics(self, event: Event) -> None:
        step = max(-_LARGEST_STEP, min(event.fields["step"], _LARGEST_STEP))
        for name, value in event.fields["values"].items():
            key = self._key(name)
            if key.startswith("vram/predicted_"):
                self._progress.peaks[key] = value
            attempt, last_step = self._progress.last_steps.get(key, (event.attempt, step))
            # An attempt that resumes from a periodic checkpoint redoes steps that the curve has already.
            if event.attempt == attempt or step > last_step or step == last_step == 0:
                self._progress.last_steps[key] = [event.attempt, step]
                self._metrics.append(Metric(key, value, _milliseconds(event), step))

    def _take_params(self, values: dict[str, str]) -> None:
        for name, value in values.items():
            key, text = self._key(name), self._text(value)
            if key not in self._progress.params:
                self._progress.params[key] = _digest(text)
                self._params[key] = text
            elif self._progress.params[key] != _digest(text):
                # MLflow refuses a changed parameter, and with it the whole batch.
                self._tags[self._key(f"changed.{key}")] = text

    def _take_profile(self, event: Event, profile: dict[str, Any]) -> None:
        self._tags["cumulus.gpu"] = profile["gpu_name"]
        self._progress.plot_due = True
        if profile["oom"]:
            self._tags["cumulus.out_of_memory"] = f"attempt {event.attempt}"
        kind = "stand_in" if is_stand_in(profile["gpu_name"]) else "measured"
        for quantity in ("allocated", "reserved", "device"):
            key, gib = f"vram/{kind}_{quantity}_gib", round((profile[f"{quantity}_bytes"] or 0) / GIB, 3)
            if gib > self._progress.peaks.get(key, 0):
                self._progress.peaks[key] = gib
                self._metrics.append(Metric(key, gib, _milliseconds(event), 0))

    def _flush(self) -> None:
        parts = [self._own_words, _OURS_FROM_HERE, describe(self._progress.peaks, self._progress.moments)]
        if len(description := "\n\n".join(filter(None, parts))) <= _LONGEST_TAG:
            self._tags[_DESCRIPTION_TAG] = description
        params = [Param(key, value) for key, value in self._params.items()]
        tags = [RunTag(key, value) for key, value in self._tags.items()]
        self._client.log_batch(self._run_id, self._metrics, params, tags)
        self._metrics, self._params, self._tags = [], {}, {}
        # Before the status, so that a run which MLflow shows as finished has all its files.
        self._send_files()
        if (event := self._new_status) is not None:
            status = _MLFLOW_STATUS[event.fields["status"]]
            if status in ("SCHEDULED", "RUNNING"):
                self._client.update_run(self._run_id, status=status)
            else:
                self._client.set_terminated(self._run_id, status, _milliseconds(event))
            self._new_status = None
        self._progress.save(self._folder)

    def _send_files(self) -> None:
        artifacts = self._folder.artifacts
        for name in dict.fromkeys(self._progress.announced):
            for file in _files_under(artifacts / name):
                self._send_file(file, file.relative_to(artifacts).as_posix())
        if self._progress.files_due:
            for file in _files_under(artifacts):
                if file.stat().st_size <= LARGEST_UNANNOUNCED_FILE_BYTES:
                    self._send_file(file, file.relative_to(artifacts).as_posix())
            for file in _files_under(self._folder.logs):
                self._send_file(file, f"logs/{file.name}", redact=True)
            if self._progress.plot_due:
                self._client.log_figure(self._run_id, draw_vram_timeline(self._folder), "vram.png")
                self._progress.plot_due = False
        self._progress.announced, self._progress.files_due = [], False

    def _send_file(self, file: Path, name: str, *, redact: bool = False) -> None:
        status = file.stat()
        if self._progress.files.get(name) == (version := [status.st_size, status.st_mtime_ns]):
            return
        # MLflow would refuse these for ever: a folder that starts with two dots, and a file where our logs go.
        parent = PurePosixPath("_/logs" if name == "logs" else re.sub(r"^\.\.", "__", name)).parent
        with tempfile.TemporaryDirectory() as scratch:
            if redact and self._destination.secrets:
                file = self._redacted_copy(file, Path(scratch, file.name))
            self._client.log_artifact(self._run_id, str(file), parent.as_posix() if parent.parts else None)
        self._progress.files[name] = version

    def _redacted_copy(self, source: Path, target: Path) -> Path:
        with source.open(errors="replace") as lines, target.open("w") as copy:
            copy.writelines(map(self._destination.redact, lines))
        return target

    def _text(self, value: str) -> str:
        return self._destination.redact(value).encode(errors="replace").decode()[:_LONGEST_VALUE]

    def _key(self, name: str) -> str:
        """MLflow treats keys as paths, and allows few characters in them."""
        parts = re.sub(r"[^\w ./:-]", "_", self._text(name))[:_LONGEST_KEY].split("/")
        return "/".join(re.sub(r"^\.\.?|^$", "_", part) for part in parts)[:_LONGEST_KEY].rstrip("/")


def _files_under(path: Path) -> list[Path]:
    """Links are left out: they could send MLflow any file of the user's."""
    found = [path, *sorted(path.rglob("*"))] if path.is_dir() else [path]
    return [file for file in found if file.is_file() and not file.is_symlink() and file.suffix != PARTIAL_SUFFIX]


def _user_tag() -> dict[str, str]:
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        return {"mlflow.user": getpass.getuser()}
    return {}


def _milliseconds(event: Event) -> int:
    return int(event.time * 1000)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
