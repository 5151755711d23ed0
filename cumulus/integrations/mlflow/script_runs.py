"""Which fit each of a script's own MLflow runs is about. One that is about none counts as a fit itself."""

import atexit
import json
import re
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow.entities import RunTag
from mlflow.utils.file_utils import local_file_uri_to_path

from cumulus.process.ranks import global_rank
from cumulus.runs.attempt import Attempt
from cumulus.runs.programs import of_this_program
from cumulus.tracking.events import EventLog, Status
from cumulus.tracking.fits import TrackedFit, in_this_process

_FIT_TAG = "cumulus.fit"
_PARENT_TAG = "mlflow.parentRunId"
_SAID_BY_THE_JOB = ("mlflow.source.", "mlflow.user", "mlflow.runName", _PARENT_TAG)
_TIME_STAMP = re.compile(r"20\d\d[-_]?[01]\d[-_]?[0-3]\d[\dT_:. -]*|\d{10,}(\.\d+)?")

_lock = threading.RLock()
"""MLflow logs the system's metrics from a thread."""


class ScriptRuns:
    """Those that this process has touched."""

    def __init__(self, attempt: Attempt, files: Any) -> None:
        self._attempt, self._files = attempt, files
        self.events = EventLog(attempt.folder, attempt=attempt.number)
        self.artifacts = attempt.folder.artifacts
        self.newest: ScriptRun | None = None
        self.taken: set[TrackedFit] = set()
        self._runs: dict[str, ScriptRun] = {}
        self._counts: Counter[str] = Counter()
        in_this_process.on_begin = self._fit_begins
        atexit.register(self._send_the_rest)

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._runs

    def create(self, run: Any, name: str | None, tags: Mapping[str, str]) -> None:
        if parent := self._runs.get(tags.get(_PARENT_TAG, "")):
            parent.stand_for_the_job()
        # MLflow starts a run by itself when a script logs with none active, as `Trainer.evaluate` does after `train`.
        is_implied = any(frame.f_code.co_name == "_get_or_start_run" for frame, _ in traceback.walk_stack(None))
        self._add(run, name, is_implied).hold({}, {**tags, **({"cumulus.script_run_name": name} if name else {})})

    def get(self, run_id: str) -> "ScriptRun":
        return self._runs.get(run_id) or self._add(self._files.get_run(run_id), None, is_implied=True)

    def fit_for(self, run_id: str, name: str | None) -> TrackedFit:
        """The same in the next attempt: by the run's id if the script goes on in it, or else by its name and order."""
        if stored := self._files.get_run(run_id).data.tags.get(_FIT_TAG):
            return TrackedFit(*json.loads(stored))
        self._counts[label := _TIME_STAMP.sub("", name or "")] += 1
        program = of_this_program(self._attempt).checkpoint_url.removeprefix(self._attempt.checkpoint_url)
        fit = TrackedFit.named(f"{program}/script/{global_rank()}/{label}/{self._counts[label]}", name or "run")
        self._files.set_tag(run_id, RunTag(_FIT_TAG, json.dumps([fit.key, fit.title, fit.settings])))
        return fit

    def _add(self, run: Any, name: str | None, is_implied: bool) -> "ScriptRun":
        self.newest = self._runs[run.info.run_id] = ScriptRun(self, run.info, name, is_implied)
        return self.newest

    def _fit_begins(self, fit: TrackedFit) -> TrackedFit:
        return self.newest.meet(fit) if self.newest and self.newest.is_open else fit

    def _send_the_rest(self) -> None:
        for run in self._runs.values():
            run.send_the_rest()


class ScriptRun:
    """Its parameters are held back until a metric, a fit, a nested run or its end shows what they are about."""

    def __init__(self, runs: ScriptRuns, info: Any, name: str | None, is_implied: bool) -> None:
        self._runs, self._id, self._name, self._is_implied = runs, info.run_id, name, is_implied
        self._folders = {Path(local_file_uri_to_path(info.artifact_uri)): ""}
        self._params: dict[str, str] = {}
        self._tags: dict[str, str] = {}
        self._first_params: dict[str, str] = {}
        self._log: EventLog | None = None
        self._own_fit: TrackedFit | None = None
        self._seen = self._before = in_this_process.latest
        self._fits_met = 0
        self._is_the_job = False
        self.is_open = True

    def hold(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        self._params.update(params)
        self._tags.update({key: value for key, value in tags.items() if not key.startswith(_SAID_BY_THE_JOB)})

    def log(self, metrics: Sequence[Any], params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        with _lock:
            if self is self._runs.newest and (latest := in_this_process.latest) not in (None, self._seen):
                self.meet(latest)  # A logger that had ended its run is used again.
            self.hold(params, tags)
            if self._log is None and not self._settle(must=bool(metrics)):
                return
            log = self._send_held()
            by_step: dict[int, dict[str, float]] = defaultdict(dict)
            for metric in metrics:
                if metric.key in by_step[metric.step]:
                    log.metrics(by_step.pop(metric.step), metric.step)
                by_step[metric.step][metric.key] = metric.value
            for step, values in by_step.items():
                log.metrics(values, step)

    def meet(self, fit: TrackedFit) -> TrackedFit:
        """A fit begins while this run is open. It continues the run's curves, if that has some of its own."""
        with _lock:
            if self._is_the_job:
                return fit
            if self._own_fit and self._own_fit.is_running:
                fit = self._own_fit
            self._own_fit, self._seen = None, fit
            self._fits_met += 1
            if self._fits_met == 2:
                self._runs.events.of_script(None).params(self._first_params)
            self._go_with(fit)
            return fit

    def stand_for_the_job(self) -> None:
        """It has runs nested in it."""
        with _lock:
            if not self._is_the_job:
                self._is_the_job, self._params = True, self._first_params | self._params
                self._go_with(None)

    def add_folder(self, folder: Path, prefix: str) -> None:
        with _lock:
            self._folders[folder] = prefix
            if self._log or self._settle(must=True):
                self._announce_folders()

    def set_status(self, ending: Status | None) -> None:
        with _lock:
            self.is_open = ending is None
            if ending:
                self.send_the_rest()
                if self._own_fit and self._log and not self._is_the_job:
                    self._log.ended(ending)

    def send_the_rest(self) -> None:
        with _lock:
            # Every rank runs the top of a script, and only one that has metrics of its own deserves a run.
            has_content = self._params or self._tags or any(folder.exists() for folder in self._folders)
            if self._log or (has_content and global_rank() == 0 and self._settle(must=True)):
                self._announce_folders()

    def _settle(self, *, must: bool) -> bool:
        fit = self._before
        is_afterthought = self._is_implied and not self._params
        if fit and (fit.is_running or (must and (fit not in self._runs.taken or is_afterthought))):
            self._go_with(fit)
        elif must:
            self._own_fit = self._runs.fit_for(self._id, self._name)
            self._go_with(self._own_fit)
        return self._log is not None

    def _go_with(self, fit: TrackedFit | None) -> None:
        if self._log is None:
            self._first_params = dict(self._params)
        if fit is not None:
            self._runs.taken.add(fit)
        self._log = self._runs.events.of_script(fit)
        self._announce_folders()

    def _send_held(self) -> EventLog:
        assert self._log is not None
        if self._params:
            self._log.params(self._params)
        if self._tags:
            self._log.tags(self._tags)
        self._params, self._tags = {}, {}
        return self._log

    def _announce_folders(self) -> None:
        log = self._send_held()
        if self._fits_met > 1:
            log = self._runs.events.of_script(None)
        for folder, prefix in self._folders.items():
            # An experiment may name a place of its own for its artifacts.
            if folder.is_relative_to(self._runs.artifacts):
                log.folder(folder.relative_to(self._runs.artifacts).as_posix(), prefix)
