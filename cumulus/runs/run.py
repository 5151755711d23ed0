"""The run that a training loop belongs to: a scheduled job, or a standalone run that is found again by its command."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress

from cumulus.process.ranks import global_rank, world_size
from cumulus.runs.attempt import Attempt, Outcome
from cumulus.runs.programs import of_this_program
from cumulus.runs.standalone.run import StandaloneRun
from cumulus.runs.standalone.script import Script
from cumulus.tracking.events import Status


class Run:
    """It records how the loop ended, so that a scheduler or the same command knows whether to go on.

    The arguments are those of `StandaloneRun`. In a job only `root` counts, since its code and arguments are fixed.
    """

    def __init__(
        self,
        label: Mapping[str, object],
        traits: Mapping[str, object] | None = None,
        *,
        root: "str | os.PathLike[str] | None",
        resume: bool,
        script: Script | None,
        alone: bool = False,
        resumable: Callable[[Attempt, bool], bool] = lambda *_: True,
    ) -> None:
        self._speaks_for_all = alone or global_rank() == 0
        self._standalone: StandaloneRun | None = None
        if (attempt := Attempt.from_environment()) is None:
            self._standalone = StandaloneRun(
                label, traits, root=root, resume=resume, alone=alone, script=script, resumable=resumable
            )
            attempt = self._standalone.attempt
        else:
            attempt = of_this_program(attempt if root is None else attempt.with_checkpoints_under(root))
        self.attempt = attempt

    @property
    def is_scheduled(self) -> bool:
        return self._standalone is None

    def begin(self) -> None:
        if self._speaks_for_all:
            self.attempt.clear_outcome()
        if self._standalone is not None:
            self._standalone.begin()

    def record(self, outcome: Outcome) -> None:
        """Once the checkpoint is durable. After a preemption the exit status says it too, so a full disk may pass."""
        with suppress(OSError) if outcome == "preempted" else nullcontext():
            if self._speaks_for_all:
                self.attempt.record_outcome(outcome)

    @property
    def has_stopping_rank(self) -> bool:
        return world_size() > 1 and self.attempt.stop_request.exists()

    def stop_other_ranks(self) -> None:
        """Through a file, for a thread that cannot use a collective because the main one may be inside one."""
        if world_size() > 1:
            with suppress(OSError):
                self.attempt.stop_request.parent.mkdir(parents=True, exist_ok=True)
                self.attempt.stop_request.touch()

    def await_first_rank(self) -> None:
        """A launcher that sees one rank exit kills the others, and the first may still be writing."""
        deadline = time.monotonic() + self.attempt.grace_seconds
        while self.attempt.outcome() != "preempted" and time.monotonic() < deadline:
            time.sleep(0.05)

    def interrupt(self) -> None:
        self.close("preempted", "interrupted from the keyboard")

    def fail(self, error: BaseException) -> None:
        self.close("failed", f"failed with {type(error).__name__}")

    def close(self, status: Status, message: str) -> None:
        """A job's status is its scheduler's to set."""
        if self._standalone is not None:
            self._standalone.close(status, message)
