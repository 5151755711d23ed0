"""`CumulusTrainerCallback`, and the way in for it."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from numbers import Real
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from cumulus.errors import CumulusError
from cumulus.integrations.transformers.attaching import TRAINER
from cumulus.integrations.transformers.fit import TrainerFit
from cumulus.tracking.events import EventLog
from cumulus.training import attachment
from cumulus.training.options import SavingOptions
from cumulus.training.stopping import exit_preempted


class CumulusTrainerCallback(TrainerCallback):
    """Saves on SIGTERM, SIGUSR1 and Ctrl-C, and periodically; resumes exactly when the command is run again.

    After a preemption the process exits with status 75. The callback also records the run's parameters, metrics and
    peak GPU memory for MLflow.

    Args:
        checkpoint_dir: A folder or an fsspec URL. By default the job's own, or one in CUMULUS_HOME.
        name: Tells this training from the script's others. By default its place and its arguments do.
        every_n_steps: Also save after this many optimizer steps.
        every_seconds: Also save after this much time. None turns it off.
        keep_last: How many of the newest checkpoints are kept.
        resume: If False, an interrupted run of the same command is left as it is, and a new one starts.
        requeue: Whether a plain `sbatch` job puts itself back in Slurm's queue.
    """

    def __init__(
        self,
        *,
        checkpoint_dir: "str | os.PathLike[str] | None" = None,
        name: str | None = None,
        every_n_steps: int | None = None,
        every_seconds: float | None = 300.0,
        keep_last: int = 2,
        resume: bool = True,
        requeue: bool = True,
    ) -> None:
        self.options = SavingOptions.checked(
            checkpoint_dir=checkpoint_dir,
            name=name,
            every_n_steps=every_n_steps,
            every_seconds=every_seconds,
            keep_last=keep_last,
            resume=resume,
            requeue=requeue,
        )
        self._events: EventLog | None = None
        self._is_expected = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_expected:
            raise CumulusError("CumulusTrainerCallback cannot look after a Trainer that bypasses `Trainer.train`.")

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, object] | None = None, **_: Any) -> None:
        numbers = {name: float(value) for name, value in (logs or {}).items() if isinstance(value, Real)}
        if self._events is not None and numbers:
            self._events.metrics(numbers, state.global_step)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Mapping[str, object], **_: Any) -> None:
        self.on_log(args, state, control, metrics)


class _Attached(CumulusTrainerCallback):
    """The script never asked for it, so nothing here may end its job."""


def intercept() -> None:
    """A callback is never shown its Trainer, and no hook of it runs before a checkpoint has to be chosen."""
    original: Any = Trainer.train
    if hasattr(original, "is_intercepted"):
        return

    @wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any) -> Any:
        return _train(self, resume_from_checkpoint, trial, lambda path: original(self, path, trial, *others, **options))

    train.is_intercepted = True  # type: ignore[attr-defined]
    Trainer.train = train  # type: ignore[method-assign]


def _train(trainer: Any, given: Any, trial: Any, train_from: Callable[[Any], Any]) -> Any:
    if (callback := _callback_of(trainer)) is None:
        return train_from(given)
    is_attached = isinstance(callback, _Attached)
    with ExitStack() as stack:
        callback._is_expected, callback._events = True, None
        stack.callback(setattr, callback, "_is_expected", False)
        if trial is not None:
            if is_attached and not getattr(trial, "number", 0):
                attachment.decline(TRAINER, "the trials of hyperparameter_search cannot be resumed")
            return train_from(given)
        try:
            if is_attached:
                attachment.check_not_detached()
            fit = stack.enter_context(TrainerFit(trainer, callback.options, given))
        except Exception as error:
            if not is_attached:
                raise
            attachment.decline(TRAINER, str(error) or repr(error))
            return train_from(given)
        callback._events = fit.events
        if is_attached and fit.is_first_of_script:
            attachment.announce(TRAINER)
        try:
            return train_from(fit.checkpoint_folder)
        except Exception as error:
            if is_attached and fit.failed_to_restore(error):
                attachment.detach_for_good(error)
                exit_preempted()
            raise


def _callback_of(trainer: Any) -> CumulusTrainerCallback | None:
    trainer.pop_callback(_Attached)
    callbacks = [item for item in trainer.callback_handler.callbacks if isinstance(item, CumulusTrainerCallback)]
    if len(callbacks) > 1:
        raise CumulusError("The trainer has more than one CumulusTrainerCallback. Give all options to a single one.")
    if not callbacks and attachment.is_wanted():
        callbacks.append(_Attached())
        trainer.add_callback(callbacks[0])
    return callbacks[0] if callbacks else None


intercept()
