"""Whether to save after this step, and whether to stop. Every rank gets the same answer."""

import time
from typing import NamedTuple

from cumulus.process.signals import StopFlag
from cumulus.training.agreement import Pace, Ranks
from cumulus.training.options import SavingOptions

_TRAINING_PER_STALL = 10


class Decision(NamedTuple):
    signal: int
    """0 if none has come."""
    is_save_due: bool


class Cadence:
    def __init__(self, options: SavingOptions, ranks: Ranks, flag: StopFlag, step: int) -> None:
        self._options, self._ranks, self._flag, self._pace = options, ranks, flag, Pace()
        self.saved(step)

    def saved(self, step: int, stall_seconds: float = 0.0) -> None:
        """A model that takes minutes to save is saved less often, so that most of the time goes into training."""
        seconds = self._options.every_seconds
        wait = float("inf") if seconds is None else max(seconds, _TRAINING_PER_STALL * stall_seconds)
        self._saved_step, self._due_at = step, time.monotonic() + wait

    def after_step(self, step: int, *, is_busy: bool = False, may_skip: bool = True, moved: bool = False) -> Decision:
        """`is_busy` says that the last save is still being written. `may_skip` is False before a long pause.

        `moved` says that there is something new to save even if `step` is what it was.
        """
        every = self._options.every_n_steps
        is_step = every is not None and step // every > self._saved_step // every
        if self._ranks.size > 1 and not self._pace.count_step() and may_skip and not is_step:
            return Decision(0, False)
        number, is_time, any_is_busy, steps = self._ranks.largest(
            self._flag.received or 0, time.monotonic() >= self._due_at, is_busy, -self._pace.propose()
        )
        self._pace.agreed_steps = -steps
        return Decision(number, is_step or bool(is_time and not any_is_busy and (moved or step > self._saved_step)))

    def signal(self) -> int:
        return self._ranks.largest(self._flag.received or 0)[0]
