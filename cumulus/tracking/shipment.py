"""Bringing MLflow up to date with one run folder."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from cumulus.profiles.profile import is_stand_in
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.description import MOST_MOMENTS, describe, moment
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import Event, read_events
from cumulus.tracking.family import FITS_TAG, Family
from cumulus.tracking.mlflow_run import MlflowRun, milliseconds
from cumulus.tracking.progress import Sent, Shipped
from cumulus.tracking.uploads import LARGEST_UNANNOUNCED_FILE_BYTES, files_under, upload
from cumulus.tracking.vram_plot import draw_vram_timeline
from cumulus.units import GIB

_DESCRIPTION_TAG = "mlflow.note.content"
_OURS_FROM_HERE = "[//]: # (Cumulus rewrites what follows. Your own notes can go above.)"
_METRICS_PER_BATCH = 5000
_LONGEST_TAG = 8000


class Shipment:
    """One pass. If it fails part-way, the next begins at the last batch that arrived."""

    def __init__(self, client: MlflowClient, home: Home, folder: RunFolder, destination: Destination) -> None:
        self._client, self._folder, self._destination = client, folder, destination
        self._family = Family(client, home, folder, destination)
        self._progress = Shipped.load(folder)
        self._own = MlflowRun(client, destination, self._progress)
        self._children = {key: MlflowRun(client, destination, sent) for key, sent in self._progress.children.items()}

    def send(self) -> None:
        if self._progress.mlflow_run_id is None:
            self._find_run()
        tags = self._own.read().data.tags
        if self._own.is_deleted:
            return
        self._own_words = tags.get(_DESCRIPTION_TAG, "").partition(_OURS_FROM_HERE)[0].rstrip()
        cursor, points = dict(self._progress.cursor), 0
        for event in read_events(self._folder, cursor):
            self._take(event)
            self._progress.cursor[event.writer] = cursor[event.writer]
            points += len(event.fields["values"]) if event.kind == "metrics" else 0
            if points >= _METRICS_PER_BATCH:
                self._flush()
                points = 0
        self._progress.cursor = cursor
        self._flush()

    def _find_run(self) -> None:
        self._own.become(run := self._family.own_run())
        self._progress.is_parent = FITS_TAG in run.data.tags
        self._progress.warnings = self._family.warnings
        self._progress.save(self._folder)

    def _take(self, event: Event) -> None:
        progress, found = self._progress, event.fields
        self._run_for(event).take(event)
        if event.is_moment:
            progress.moments.append(moment(event, self._own.text(found["message"])))
            del progress.moments[:-MOST_MOMENTS]
        if event.kind == "metrics":
            progress.peaks.update(
                {key: gib for key, gib in found["values"].items() if key.startswith("vram/predicted_")}
            )
        elif event.kind == "profile":
            self._take_profile(event, found["profile"])
        elif event.kind == "artifact":
            progress.announced.append(found["name"])
        elif event.kind == "folder":
            progress.folders[found["name"]] = [event.fit[0] if event.fit else "", found["prefix"]]
            progress.announced.append(found["name"])
        elif event.kind == "status":
            progress.status = [found["status"], milliseconds(event)]
            progress.files_due |= found["status"] != "running"
            self._own.tags["cumulus.status"] = found["status"]
            self._own.tags["cumulus.reason"] = self._own.text(found["message"])
            self._own.tags["cumulus.attempts"] = str(event.attempt)

    def _run_for(self, event: Event) -> MlflowRun:
        """The first fit goes to the run itself, since nothing tells whether another will follow."""
        if (fit := event.fit) is None:
            return self._own
        if not self._progress.is_parent:
            self._progress.only_fit = self._progress.only_fit or fit
            if self._progress.only_fit[0] == fit[0]:
                return self._own
            self._become_parent(self._progress.only_fit)
        return self._children.get(fit[0]) or self._add_child(fit, milliseconds(event))

    def _become_parent(self, first: list[str]) -> None:
        self._own.flush()
        earlier, run = self._progress, self._own.read()
        earlier.is_parent, earlier.only_fit = True, None
        if run.info.run_id == self._destination.run_id:  # Whoever gave it holds it for the whole run.
            self._add_child(first, run.info.start_time)
            self._take_again(lambda event: event.fit is not None)
            return
        kept = Sent(**{item.name: getattr(earlier, item.name) for item in fields(Sent)})
        self._progress = replace(earlier, **vars(Sent()), peaks={}, moments=[], children={first[0]: kept})
        self._own = MlflowRun(self._client, self._destination, self._progress)
        self._own.become(self._family.parent_for(run, first))
        child = self._children[first[0]] = MlflowRun(self._client, self._destination, kept)
        child.tags[_DESCRIPTION_TAG] = self._own_words
        self._take_again(lambda event: event.fit is None)

    def _take_again(self, is_wanted: Callable[[Event], bool]) -> None:
        for event in filter(is_wanted, read_events(self._folder, until=self._progress.cursor)):
            self._take(event)

    def _add_child(self, fit: list[str], start_ms: int) -> MlflowRun:
        self._own.tags[FITS_TAG] = str(number := len(self._children) + 1)
        self._own.flush()
        parent = self._own.read()
        child = self._children[fit[0]] = MlflowRun(self._client, self._destination, Sent())
        child.become(self._family.child(parent, fit, number, start_ms))
        child.take_params({key: text for key, text in parent.data.params.items() if key.startswith(("job.", "sweep."))})
        self._progress.children[fit[0]] = child.sent
        return child

    def _take_profile(self, event: Event, profile: dict[str, Any]) -> None:
        self._own.tags["cumulus.gpu"] = profile["gpu_name"]
        self._progress.plot_due = True
        if profile["oom"]:
            self._own.tags["cumulus.out_of_memory"] = f"attempt {event.attempt}"
        kind = "stand_in" if is_stand_in(profile["gpu_name"]) else "measured"
        for quantity in ("allocated", "reserved", "device"):
            key, gib = f"vram/{kind}_{quantity}_gib", round((profile[f"{quantity}_bytes"] or 0) / GIB, 3)
            if gib > self._progress.peaks.get(key, 0):
                self._progress.peaks[key] = gib
                self._own.add_point(key, gib, event)

    def _flush(self) -> None:
        progress = self._progress
        self._own_words = self._own.tags.pop(_DESCRIPTION_TAG, self._own_words)
        parts = [self._own_words, _OURS_FROM_HERE, describe(progress.peaks, [*progress.warnings, *progress.moments])]
        if len(description := "\n\n".join(filter(None, parts))) <= _LONGEST_TAG:
            self._own.tags[_DESCRIPTION_TAG] = description
        for run in (*self._children.values(), self._own):
            run.flush()
        # Before the status, so that a run which MLflow shows as finished has all its files.
        self._send_folders()
        self._send_files()
        for child in self._children.values():
            if status := child.sent.ended or progress.status:
                child.show_status(*status[:2])
        if progress.status:
            self._own.show_status(*progress.status)
        progress.announced, progress.files_due = [], False
        progress.save(self._folder)

    def _send_folders(self) -> None:
        """Those that the script gave to MLflow's own functions. Of two files with one name, the later counts."""
        progress = self._progress
        due: dict[MlflowRun, dict[str, Path]] = defaultdict(dict)
        for name, (key, prefix) in progress.folders.items():
            if progress.files_due or name in progress.announced:
                folder = self._folder.artifacts / name
                due[self._children.get(key, self._own)].update(files_under(folder, folder, prefix))
        for run, files in due.items():
            upload(self._client, run, files)

    def _send_files(self) -> None:
        progress, artifacts, logs = self._progress, self._folder.artifacts, self._folder.logs
        for name in dict.fromkeys(progress.announced):
            if name not in progress.folders:
                upload(self._client, self._own, files_under(artifacts / name, artifacts))
        if not progress.files_due:
            return
        sent_apart = tuple(f"{name}/" for name in progress.folders)
        others = {
            name: file
            for name, file in files_under(artifacts, artifacts).items()
            if not name.startswith(sent_apart) and file.stat().st_size <= LARGEST_UNANNOUNCED_FILE_BYTES
        }
        upload(self._client, self._own, others)
        upload(self._client, self._own, files_under(logs, logs, "logs"), hiding=self._destination)
        if progress.plot_due:
            self._client.log_figure(self._own.id, draw_vram_timeline(self._folder), "vram.png")
            progress.plot_due = False
