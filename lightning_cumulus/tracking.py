"""A fit's parameters and metrics on their way to the event log, and a script's own MLflow run across attempts."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from cumulus.runs.attempt import Attempt
from cumulus.storage.files import read_record, write_record
from lightning_cumulus.adapter import Internals

FORMAT_VERSION = 1
_FLUSH_SECONDS = 2.0
_SECONDS_FOR_LOGGERS = 3.0

logger = logging.getLogger("cumulus")


class Tracker:
    """Runs on the first rank. Reading a metric waits for the GPU, so they are read together every few seconds."""

    def __init__(self, internals: Internals, attempt: Attempt, fit_name: str) -> None:
        self._internals, self._trainer, self._events = internals, internals.trainer, attempt.events
        self._record = attempt.folder.path / f"{fit_name}-loggers.json"
        self._pending: list[tuple[dict[str, Any], int]] = []
        self._flushed_at = time.monotonic()

    def log_parameters(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        settings = {
            "model": type(module).__name__,
            "precision": trainer.precision,
            "max_epochs": trainer.max_epochs,
            "max_steps": trainer.max_steps,
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
        }
        values = {**getattr(trainer.datamodule, "hparams", {}), **module.hparams, "trainer": settings}
        self._events.params(dict(_flattened(values)))
        self._events.tags(
            {"cumulus.world_size": trainer.world_size, "cumulus.strategy": type(trainer.strategy).__name__}
        )

    def receive(self, metrics: dict[str, Any], step: int) -> None:
        # A logged tensor may be changed in place before it is read.
        values = {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in metrics.items()}
        self._pending.append(({"epoch": self._trainer.current_epoch, **values}, step))

    def flush_if_due(self) -> None:
        if self._pending and time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._flushed_at = self._pending, [], time.monotonic()
        for values, step in pending:
            numbers = {}
            for name, value in values.items():
                with suppress(TypeError, ValueError, RuntimeError):
                    numbers[name] = float(value)
            self._events.metrics(numbers, int(numbers.pop("step", step)))

    def reattach_loggers(self) -> None:
        """Point each `MLFlowLogger` at the run that it had in the earlier attempts."""
        record = read_record(self._record, FORMAT_VERSION) or {"runs": []}
        for own, run_id in zip(self._internals.mlflow_loggers(), record["runs"], strict=False):
            from mlflow.exceptions import MlflowException

            self._internals.point_logger_at(own, run_id)
            try:
                own.experiment.update_run(run_id, status="RUNNING")
            except MlflowException as error:
                logger.warning("Cannot continue MLflow run %s, so the logger starts a new one: %s", run_id, error)
                self._internals.point_logger_at(own, None)
            else:
                self._internals.patch(own, "log_hyperparams", _log_hyperparams_again)

    def remember_loggers(self) -> None:
        if runs := [own.run_id for own in self._internals.mlflow_loggers()]:
            write_record(self._record, {"runs": runs}, FORMAT_VERSION)
            self._events.tags({"cumulus.logger_run_id": ",".join(runs)})

    def pause_loggers(self) -> None:
        """Have every logger write out what it holds. One whose server does not answer must not hold up the exit."""
        own_runs = self._internals.mlflow_loggers()
        # MLflow has no status for "preempted"; KILLED is the nearest.
        threads = [
            threading.Thread(target=_finalize, args=(own, "KILLED" if own in own_runs else "preempted"), daemon=True)
            for own in self._trainer.loggers
        ]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _SECONDS_FOR_LOGGERS
        for thread in threads:
            thread.join(deadline - time.monotonic())


def _finalize(own: Any, status: str) -> None:
    try:
        own.finalize(status)
    except Exception as error:  # Each logger has errors of its own.
        logger.warning("%s could not be closed: %s", type(own).__name__, error)


def _log_hyperparams_again(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    from mlflow.exceptions import MlflowException

    try:
        original(*arguments, **options)
    except MlflowException as error:
        logger.warning("The MLflow run keeps its first hyperparameters: %s", error)


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        elif not str(name).startswith("_"):
            yield f"{prefix}{name}", value
