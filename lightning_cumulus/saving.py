"""When a fit saves, and when it stops. Both happen only where all ranks agree, between two optimizer steps."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from cumulus.process.signals import StopFlag
from cumulus.storage.checkpoints import SupersededError
from cumulus.training.agreement import Ranks
from cumulus.training.cadence import Cadence
from cumulus.training.saving.writer import Draft, Writer
from lightning_cumulus.adapter import Internals
from lightning_cumulus.options import Options
from lightning_cumulus.state.progress import Stage

_SHORT_VALIDATION_SECONDS = 2.0
_LEAST_VALIDATION_PER_COPY = 10


class Stopped(BaseException):
    """Unwinds the loops. Like KeyboardInterrupt, it is not for a script's `except Exception`."""

    def __init__(self, number: int, step: int | None) -> None:
        super().__init__(number, step)
        self.number = number
        self.step = step
        """None if the last save failed."""


class Saving:
    def __init__(
        self,
        internals: Internals,
        options: Options,
        ranks: Ranks,
        flag: StopFlag,
        writer: Writer,
        draft: Callable[[Stage, bool], Draft],
        *,
        may_fail: bool,
    ) -> None:
        """`may_fail` is whether a state that cannot be saved at all ends the fit, rather than being reported."""
        self._may_fail = may_fail
        self._internals, self._trainer, self._options = internals, internals.trainer, options
        self._ranks, self.writer, self._draft = ranks, writer, draft
        self._callbacks = self._trainer.callbacks
        self._saved_place: object = None
        self._seen_step = self._trainer.global_step
        self._cadence = Cadence(options, ranks, flag, self._seen_step)
        self._just_voted = False
        self._held: Draft | None = None
        self._validation_started = 0.0
        self._validation_seconds = float("inf")
        self._may_leave_validation = False

    def is_saved_at(self, stage: Stage) -> None:
        self._saved_place = self._place(stage)
        self._cadence.saved(self._trainer.global_step)

    def before_batch(self) -> None:
        """Only after start-up, a validation or the turn of an epoch: otherwise the ranks have only just voted."""
        batches_done = self._internals.batches_done
        if not (self._just_voted and batches_done) and self._is_boundary():
            self.stop_if_asked("before_batch")

    def after_batch(self) -> None:
        self._held, self._may_leave_validation = None, False
        self._just_voted = self._is_boundary()
        step, self._seen_step = self._trainer.global_step, self._trainer.global_step
        if not self._just_voted:
            return
        may_leave = self._internals.may_leave_training()
        # Lightning counts no steps for a script that steps its optimizers behind Lightning's back.
        number, is_due = self._cadence.after_step(step, is_busy=self.writer.is_busy, may_skip=not may_leave, moved=True)
        if self._saved_place == self._place("after_batch"):
            self._may_leave_validation = True
            if number:
                self._stop(number, "after_batch")
            return
        pinned = self._trainer.current_epoch in self._options.keep_epochs and self._internals.is_epoch_trained
        if number:
            self._stop(number, "after_batch", pinned)
        if pinned or is_due:
            with self._attempting():
                self.writer.write_later(self.writer.copy(self._draft("after_batch", pinned)))
            self.is_saved_at("after_batch")
            self._may_leave_validation = True
        elif may_leave and self._is_long_validation_next():
            # Callbacks may swap the weights for a validation, so what a signal during it saves is taken before.
            with self._attempting():
                self._held = self.writer.copy(self._draft("after_batch", False))
            self._may_leave_validation = True

    def hear(self, hook: str) -> None:
        if hook == "on_validation_start":
            self._validation_starts()
        elif hook == "on_validation_batch_start":
            self._validation_batch_starts()
        elif hook == "on_validation_end":
            self._validation_ends()

    def _validation_starts(self) -> None:
        self._just_voted, self._validation_started = False, time.monotonic()
        if self._may_leave_validation and self._ranks.size > 1:
            # A vote after every batch needs every rank to have as many.
            count = sum(self._trainer.num_val_batches)
            most, least = self._ranks.largest(*((-1, 0) if count == float("inf") else (int(count), -int(count))))
            self._may_leave_validation = most == -least

    def _validation_batch_starts(self) -> None:
        if self._may_leave_validation and (number := self._cadence.signal()):
            if self._held is not None:
                self.writer.write_now(self._held)
            self._leave(number)

    def _validation_ends(self) -> None:
        self._held, self._may_leave_validation = None, False
        self._validation_seconds = time.monotonic() - self._validation_started

    def stop_if_asked(self, stage: Stage) -> None:
        if number := self._cadence.signal():
            self._stop(number, stage)

    def finish(self) -> None:
        """The end is saved too: if the rest of the script is cut short, its next attempt need not train again."""
        if self._saved_place != self._place("finished"):
            with self._attempting():
                self.writer.write_now(self._draft("finished", False))
            self.is_saved_at("finished")
        self.writer.close()

    @contextmanager
    def _attempting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._may_fail or isinstance(error, SupersededError):
                raise
            if not self.writer.has_failed:
                self.writer.report(self._trainer.global_step, error)

    def _is_long_validation_next(self) -> bool:
        long_enough = max(_SHORT_VALIDATION_SECONDS, _LEAST_VALIDATION_PER_COPY * self.writer.copy_seconds)
        return bool(self._ranks.largest(self._validation_seconds > long_enough and self._internals.will_validate())[0])

    def _place(self, stage: Stage) -> object:
        return self._trainer.current_epoch, self._internals.batches_done, stage

    def _is_boundary(self) -> bool:
        # A finder that runs trial steps sets the callbacks aside.
        if self._internals.is_restarting or self._trainer.callbacks is not self._callbacks:
            return False
        if self._trainer.lightning_module.automatic_optimization:
            return not self._internals.is_accumulating
        # The gradients are saved, but only the first rank's, and ranks may differ until they step.
        has_stepped = self._trainer.global_step != self._seen_step
        if self._internals.has_engine:  # Its gradients cannot be saved at all.
            return has_stepped and not self._internals.is_accumulating
        return self._ranks.size == 1 or has_stepped or not self._internals.batches_done

    def _stop(self, number: int, stage: Stage, pinned: bool = False) -> NoReturn:
        if self._saved_place != self._place(stage):
            with self._attempting():
                self.writer.write_now(self._draft(stage, pinned))
        self._leave(number)

    def _leave(self, number: int) -> NoReturn:
        self.writer.close()
        raise Stopped(number, None if self.writer.has_failed else self._trainer.global_step)
