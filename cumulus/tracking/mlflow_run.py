"""One MLflow run as it is being written: what it can take, and what it has already."""

import hashlib
import re

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from cumulus.tracking.destination import Destination
from cumulus.tracking.events import Event
from cumulus.tracking.progress import Sent
from cumulus.tracking.source import SOURCE_PREFIX

_LARGEST_STEP = 2**63 - 1
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
_BY_SCRIPT = "script's\n"
"""Before a parameter's key in `Sent.params`. No key has a line break."""
_MLFLOW_STATUS = {
    "pending": "SCHEDULED",
    "running": "RUNNING",
    "preempted": "KILLED",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "cancelled": "KILLED",
}


class MlflowRun:
    """It gathers events until `flush`, and notes them in `sent`."""

    def __init__(self, client: MlflowClient, destination: Destination, sent: Sent) -> None:
        self._client, self._destination, self.sent = client, destination, sent
        self._metrics: list[Metric] = []
        self._params: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self._is_deleted: bool | None = None

    @property
    def id(self) -> str:
        return str(self.sent.mlflow_run_id)

    @property
    def is_deleted(self) -> bool:
        """Then the user does not want it, and MLflow would refuse every write."""
        if self._is_deleted is None:
            self.read()
        return bool(self._is_deleted)

    def read(self) -> Run:
        run = self._client.get_run(self.id)
        self._is_deleted = run.info.lifecycle_stage == "deleted"
        return run

    def become(self, run: Run) -> None:
        self.sent.mlflow_run_id = run.info.run_id
        self.sent.params = {key: digest(value) for key, value in run.data.params.items()}

    def take(self, event: Event) -> None:
        if event.kind == "metrics":
            self._take_metrics(event)
        elif event.kind == "params":
            self.take_params(event.fields["values"], by_script=event.is_by_script)
        elif event.kind == "tags":
            for name, value in event.fields["values"].items():
                self.tags[_key(name)] = storable(value) if name.startswith(SOURCE_PREFIX) else self.text(value)
        elif event.kind == "ended":
            self.sent.ended = [event.fields["status"], milliseconds(event), event.attempt]

    def add_point(self, key: str, value: float, event: Event, step: int = 0) -> None:
        self._metrics.append(Metric(key, value, milliseconds(event), step))

    def _take_metrics(self, event: Event) -> None:
        step = max(-_LARGEST_STEP, min(event.fields["step"], _LARGEST_STEP))
        # A fit's points may come twice within one attempt: from a restarted rank, or from the script and a callback.
        source = event.writer if event.fit else event.attempt
        for name, value in event.fields["values"].items():
            key = _key(name)
            if _is_new(self.sent.last_steps.get(key), event, source, step, value):
                self.sent.last_steps[key] = [source, step, repr(value)]
                self.add_point(key, value, event, step)
                if self.sent.ended and self.sent.ended[2] < event.attempt:
                    self.sent.ended = None

    def take_params(self, values: dict[str, str], *, by_script: bool = False) -> None:
        known = self.sent.params
        for name, value in values.items():
            key, text = _key(name), storable(self._destination.redact_param(name, value))
            if key not in known and _BY_SCRIPT + key not in known:
                self._params[key] = text
            # A script and a callback may write one value in two ways, so each is compared only with itself.
            if known.setdefault(_BY_SCRIPT + key if by_script else key, digest(text)) != digest(text):
                # MLflow refuses a changed parameter, and with it the whole batch.
                self.tags[_key(f"changed.{key}")] = text

    def flush(self) -> None:
        if (self._metrics or self._params or self.tags) and not self.is_deleted:
            params = [Param(key, value) for key, value in self._params.items()]
            tags = [RunTag(key, value) for key, value in self.tags.items()]
            self._client.log_batch(self.id, self._metrics, params, tags)
        self._metrics, self._params, self.tags = [], {}, {}

    def show_status(self, status: str, since_ms: int) -> None:
        if self.sent.shown == [status, since_ms] or self.is_deleted:
            return
        if status in ("pending", "running"):
            self._client.update_run(self.id, status=_MLFLOW_STATUS[status])
        else:
            self._client.set_terminated(self.id, _MLFLOW_STATUS[status], since_ms)
        self.sent.shown = [status, since_ms]

    def text(self, value: str) -> str:
        return storable(self._destination.redact(value))


def _is_new(last: list[object] | None, event: Event, source: object, step: int, value: float) -> bool:
    """An attempt that resumes from a periodic checkpoint redoes steps that the curve has already."""
    if last is None:
        return True
    last_source, last_step, *last_value = last
    assert isinstance(last_step, int)
    if step != last_step:
        return step > last_step or source == last_source
    # Step 0 is also where a script's values go that have no step, and of those the latest counts.
    may_lack_step = step == 0 and (event.is_by_script or not event.fit)
    if last_value == [repr(value)]:
        return may_lack_step and source == last_source
    return may_lack_step or source == last_source


def _key(name: str) -> str:
    """MLflow treats keys as paths, and allows few characters in them."""
    parts = re.sub(r"[^\w ./:-]", "_", name)[:_LONGEST_KEY].split("/")
    return "/".join(re.sub(r"^\.\.?|^$", "_", part) for part in parts)[:_LONGEST_KEY].rstrip("/")


def storable(text: str) -> str:
    return text.encode(errors="replace").decode()[:_LONGEST_VALUE]


def milliseconds(event: Event) -> int:
    return int(event.time * 1000)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
