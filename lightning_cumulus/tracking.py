"""A fit's parameters and metrics on their way to the event log, and a script's own MLflow run across attempts."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial, wraps
from typing import Any

import torch

from cumulus.runs.attempt import Attempt
from cumulus.runs.programs import events_of_fit
from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import outbox
from cumulus.tracking.events import EventLog
from cumulus.tracking.parameters import flattened
from cumulus.training.data.randomness import chosen_seed
from lightning_cumulus.adapter import Internals

FORMAT_VERSION = 1
_FLUSH_SECONDS = 2.0
_SECONDS_FOR_LOGGERS = 3.0

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class _Fitted:
    module: "weakref.ref[Any]"
    description: str
    events: EventLog
    folder: RunFolder


_fitted: list[_Fitted] = []


class Tracker:
    """Runs on the first rank. Reading a metric waits for the GPU, so they are read together every few seconds."""

    def __init__(self, internals: Internals, attempt: Attempt, fit_name: str) -> None:
        self._internals, self._trainer = internals, internals.trainer
        self._attempt, self._fit_name = attempt, fit_name
        self._record = attempt.folder.path / f"{fit_name}-loggers.json"
        self._pending: list[tuple[dict[str, Any], int]] = []
        self._flushed_at = time.monotonic()

    @cached_property
    def _events(self) -> EventLog:
        """Not before it is needed, since a fit whose layers turn out to differ goes on with another tracker."""
        attempt, module = self._attempt, self._trainer.lightning_module
        events = events_of_fit(attempt, self._fit_name, type(module).__name__)
        _fitted.append(_Fitted(weakref.ref(module), _description(module), events, attempt.folder))
        self._internals.undo.push(self._note_end)
        _hear_tests_of(self._internals.lightning().Trainer)
        return events

    def _note_end(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._events.ended("failed")
        elif error is None and self._trainer.state.finished:
            self._events.ended("succeeded")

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
        self._events.params(flattened({**_seed(), **values}))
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
            numbers = _numbers(values)
            self._events.metrics(numbers, int(numbers.pop("step", step)))

    def reattach_loggers(self) -> None:
        """Point each `MLFlowLogger` at the run that it had in the earlier attempts."""
        record = read_record(self._record, FORMAT_VERSION) or {"runs": []}
        for own, run_id in zip(self._internals.mlflow_loggers(), record["runs"], strict=False):
            from mlflow.exceptions import MlflowException

            self._internals.point_logger_at(own, run_id)
            try:
                own.experiment.update_run(run_id, status="RUNNING")
                latest = own.experiment.get_run(run_id).data.to_proto().metrics
            except MlflowException as error:
                logger.warning("Cannot continue MLflow run %s, so the logger starts a new one: %s", run_id, error)
                self._internals.point_logger_at(own, None)
            else:
                self._internals.patch(own, "log_hyperparams", _log_hyperparams_again)
                last_steps = {(run_id, point.key): point.step for point in latest}
                self._internals.patch(own.experiment, "log_batch", partial(_log_new_steps, last_steps))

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


@cache
def _hear_tests_of(trainer_class: Any) -> None:
    """For good and for every trainer, since a test comes after the fit and often has a trainer of its own."""
    original = trainer_class.test

    @wraps(original)
    def test(trainer: Any, *arguments: Any, **options: Any) -> Any:
        results = original(trainer, *arguments, **options)
        _log_test_results(trainer, results)
        return results

    trainer_class.test = test


def _log_test_results(trainer: Any, results: Any) -> None:
    """They go to the fit that trained the module, or one like it if it was loaded. Failing that, to the job."""
    if not results or not trainer.is_global_zero or trainer.fast_dev_run:
        return
    module, job = trainer.lightning_module, Attempt.from_environment()
    fits = [fit for fit in _fitted if fit.module() is module]
    if not fits and _fitted and trainer.global_step == 0:
        description = _description(module)
        fits = [fit for fit in _fitted if fit.description == description]
    if (log := fits[-1] if fits else job) is not None:
        log.events.metrics(
            _numbers({name: value for one in results for name, value in one.items()}), trainer.global_step
        )
        if job is None:
            outbox.request(Home.locate(), log.folder)


def _description(module: Any) -> str:
    return f"{type(module).__qualname__} {sorted(flattened(module.hparams).items())}"


def _seed() -> dict[str, object]:
    """That of `seed_everything`, or else of `torch.manual_seed`."""
    if seed := os.environ.get("PL_GLOBAL_SEED"):
        return {"seed": seed}
    return {} if (chosen := chosen_seed()) is None else {"seed": chosen}


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError, RuntimeError):
            numbers[name] = float(value)
    return numbers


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


def _log_new_steps(
    last_steps: Mapping[tuple[str, str], int],
    original: Callable[..., Any],
    run_id: str,
    metrics: Sequence[Any] = (),
    *arguments: Any,
    **options: Any,
) -> Any:
    """After a kill, the fit redoes the steps since its checkpoint, and MLflow would keep both values."""
    new = [point for point in metrics if point.step > last_steps.get((run_id, point.key), -1)]
    return original(run_id, new, *arguments, **options)
