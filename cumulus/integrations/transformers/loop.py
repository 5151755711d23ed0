"""The Trainer's loop, with a position that can be saved between two steps or inside an evaluation, and taken up.

Left to itself the Trainer resumes by the step count. That skips the end of an epoch, loses the random state of the
loader and its workers, and takes a stream's later passes for its first.
"""

import copy
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import transformers.trainer

from cumulus.errors import CumulusError
from cumulus.integrations.transformers.files import Snapshot
from cumulus.integrations.transformers.state import RankState
from cumulus.process.patches import patched
from cumulus.training.data.batches import Iterated, ResumableBatches
from cumulus.training.data.workers import shielding_workers
from cumulus.training.state import packing

_NEEDED = ("_init_training_state", "_run_epoch", "_finalize_training")
_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save")


class Listener(Protocol):
    def has_begun(self, place: str) -> None: ...
    def between_steps(self, *, may_skip: bool) -> None: ...
    def in_evaluation(self, before: Snapshot | None) -> None: ...
    def has_trained(self) -> None: ...


def check_version(trainer: Any) -> None:
    if not all(hasattr(trainer, name) for name in _NEEDED):
        raise CumulusError(
            f"transformers {transformers.__version__} is not supported: exact resume depends on the inner workings of "
            "its loop. Install 'transformers>=5.3,<6'."
        )


class TrainerLoop:
    def __init__(self, trainer: Any, listener: Listener, saved: dict[str, Any] | None, stack: ExitStack) -> None:
        """Without `saved` the Trainer resumes in its own way, if at all."""
        self._trainer, self._listener, self._saved, self._stack = trainer, listener, saved, stack
        self._differences: list[str] = []
        self._state: RankState | None = None
        self._batches: ResumableBatches | None = None
        self._epoch = self._skipped = self._offset = self._epoch_length = 0
        self._has_ended = self._is_reentering = self._is_quiet = False
        self._before_evaluation: Snapshot | None = None
        self._shield: ExitStack | None = None
        self._last_step: dict[str, Any] = saved["last_step"] if saved else {"grad_norm": None, "learning_rate": None}
        self._began_at, self._earlier_seconds = time.monotonic(), saved["seconds"] if saved else 0.0
        skipper = (trainer, "get_resumed_dataloader")
        if not hasattr(*skipper):  # Before 5.26 a subclass has no say in it.
            skipper = (transformers.trainer, "skip_first_batches")
        self._resumed_loader = getattr(*skipper)
        handler = trainer.callback_handler
        replacements: list[tuple[object, str, Callable[..., Any]]] = [
            (trainer, "_init_training_state", self._choose_start),
            (*skipper, lambda _, loader, count: loader),
            (trainer, "_load_rng_state", lambda load, folder: self._saved or load(folder)),
            (trainer, "_run_epoch", self._run_epoch),
            (trainer, "_maybe_log_save_evaluate", self._after_step),
            (trainer, "_evaluate", self._evaluate),
            (trainer, "evaluation_loop", self._evaluation_loop),
            (trainer, "_finalize_training", self._finalize),
            (handler, "on_train_begin", self._begin),
            (handler, "on_epoch_end", self._end_epoch),
            (handler, "on_prediction_step", self._after_evaluated_batch),
        ]
        for owner, name, replacement in replacements:
            stack.enter_context(patched(owner, name, replacement))
        stack.callback(self._close)

    @property
    def place(self) -> object:
        return self._trainer.state.global_step, self._epoch, self._has_ended

    def take_differences(self) -> list[str]:
        """What could not be put back. A loader finds some of that only at its first batch."""
        differences, self._differences[:] = list(self._differences), []
        return differences

    def snapshot(self, stage: str) -> Snapshot:
        """`stage` is "training", "evaluation" if one is still to come, or "finished"."""
        assert self._state is not None
        assert self._batches is not None
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.log_history, state.stateful_callbacks = list(state.log_history), copy.deepcopy(state.stateful_callbacks)
        position = self._offset + self._batches.position
        flags = {name: getattr(trainer.control, name) for name in _FLAGS}
        is_over = stage == "finished" or flags["should_training_stop"] or flags["should_epoch_stop"]
        in_use = not (is_over or self._has_ended or position >= self._epoch_length)
        own = {
            "stage": stage,
            "batch_size": trainer._train_batch_size,
            "epoch": self._epoch,
            "position": position,
            "skipped": self._skipped,
            "has_ended": self._has_ended,
            "in_use": in_use,
            "flags": flags,
            "last_step": dict(self._last_step),
            "seconds": self._earlier_seconds + time.monotonic() - self._began_at,
            "data": None if stage == "finished" else self._batches.state(in_use=in_use),
            "rank": self._state.capture(),
        }
        return Snapshot(state, packing.pack(own), stage)

    def _choose_start(self, original: Callable[..., Any], *arguments: Any) -> tuple[int, int]:
        """The first epoch to run, and the batches of it that are done. It runs again if the batch size is lowered."""
        self._close()
        epoch, position = original(*arguments)
        if self._saved is not None and self._saved["batch_size"] != self._trainer._train_batch_size:
            self._saved = None
            self._differences.append("the batch size has changed")
        if (saved := self._saved) is None:
            self._epoch, self._skipped = epoch, position
            return epoch, position
        self._epoch, self._skipped, self._has_ended = saved["epoch"], saved["skipped"], saved["has_ended"]
        is_settled = saved["has_ended"] and saved["stage"] == "training"
        if saved["stage"] == "finished" or (is_settled and saved["flags"]["should_training_stop"]):
            return arguments[2], 0
        self._is_reentering = not is_settled
        return (saved["epoch"] + 1, 0) if is_settled else (saved["epoch"], saved["position"])

    def _begin(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        control = original(*arguments, **options)
        trainer, saved = self._trainer, self._saved
        self._state, self._is_quiet = RankState(trainer), saved is not None
        loader = trainer.callback_handler.train_dataloader
        self._batches = self._resumable(self._resumed_loader(loader, self._skipped) if self._skipped else loader)
        self._offset = self._skipped
        place = f"step {trainer.state.global_step}"
        if saved is not None:
            self._state.prepare(saved["rank"])
            if saved["data"] is not None:
                self._batches.load(saved["data"])
            self._offset = saved["position"] - self._batches.position
            self._differences += self._state.restore(copy.deepcopy(saved["rank"]))
            place = "the end of this fit" if saved["stage"] == "finished" else place
        self._listener.has_begun(place)
        return control

    def _resumable(self, loader: Any) -> ResumableBatches:
        return ResumableBatches(loader, self._differences.append)

    def _run_epoch(self, original: Callable[..., Any], **given: Any) -> None:
        assert self._batches is not None
        self._epoch_length, self._is_quiet = given["steps_in_epoch"], False
        if self._is_reentering:
            self._reenter(original, given)
            return
        if self._skipped and given["epoch"] != self._epoch:
            self._batches.close()
            self._batches, self._skipped = self._resumable(given["train_dataloader"]), 0
        self._epoch, self._offset, self._has_ended = given["epoch"], self._skipped, False
        original(**{**given, "train_dataloader": Iterated(given["train_dataloader"], self._batches.__iter__)})

    def _reenter(self, original: Callable[..., Any], given: dict[str, Any]) -> None:
        trainer, saved, batches = self._trainer, self._saved, self._batches
        assert saved is not None
        assert batches is not None
        assert self._state is not None
        self._is_reentering = False
        self._state.restore(saved["rank"])  # The callbacks have seen this epoch begin for a second time.
        vars(trainer.control).update(saved["flags"])
        if saved["stage"] == "evaluation":
            trainer.control.should_evaluate = True
            model, ignored = given["model"], given["ignore_keys_for_eval"]
            trainer._maybe_log_save_evaluate(trainer._tr_loss, None, model, None, self._epoch, ignored, time.time())
        if self._has_ended:
            return
        goes_on = saved["in_use"] and not (trainer.control.should_training_stop or trainer.control.should_epoch_stop)
        if saved["in_use"] and not goes_on:
            batches.drop_pass()
        ignores_skip, trainer.args.ignore_data_skip = trainer.args.ignore_data_skip, False
        self._stack.callback(setattr, trainer.args, "ignore_data_skip", ignores_skip)
        loader = Iterated(given["train_dataloader"], batches.__iter__ if goes_on else ().__iter__)
        original(**{**given, "train_dataloader": loader})

    def _end_epoch(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._has_ended = True
        return original(*arguments, **options)

    def _after_step(self, original: Callable[..., Any], loss: Any, norm: Any, *others: Any, **options: Any) -> None:
        """The end of an epoch logs the figures of its last step, which may have been an earlier attempt's."""
        assert self._state is not None
        self._state.buckets.settle()
        if (rate := options.get("learning_rate")) is not None:
            self._last_step = {"grad_norm": norm, "learning_rate": rate}
        options["learning_rate"] = self._last_step["learning_rate"]
        original(loss, self._last_step["grad_norm"], *others, **options)
        self._listener.between_steps(may_skip=not self._has_ended)

    def _evaluate(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._is_quiet:  # It has had its evaluation on start.
            return {}
        self._before_evaluation = self.snapshot("evaluation") if self._epoch_length else None
        with ExitStack() as self._shield:
            try:
                return original(*arguments, **options)
            finally:
                self._shield = self._before_evaluation = None

    def _evaluation_loop(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Its workers start on the way to the first batch."""
        if self._shield is not None and self._trainer.args.dataloader_num_workers:
            self._shield.enter_context(shielding_workers())
        return original(*arguments, **options)

    def _after_evaluated_batch(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._shield is not None:
            self._shield.close()
            self._listener.in_evaluation(self._before_evaluation)
        return original(*arguments, **options)

    def _finalize(self, original: Callable[..., Any], trial: Any, samples: Any, start_time: float) -> Any:
        """The speed that it reports is that of all attempts."""
        self._listener.has_trained()
        return original(trial, samples, start_time - self._earlier_seconds)

    def _close(self) -> None:
        if self._state is not None:
            self._state.buckets.close()
        if self._batches is not None:
            self._batches.close()
        self._state = self._batches = None
        self._epoch_length, self._has_ended = 0, False
