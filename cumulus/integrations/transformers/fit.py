"""One call of `Trainer.train` on one rank: which checkpoint it starts from, when it saves, and when it stops."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch.distributed as dist

from cumulus.integrations.transformers import description
from cumulus.integrations.transformers.files import Snapshot, TrainerFiles, scripts_checkpoint, step_of
from cumulus.integrations.transformers.loop import TrainerLoop, check_version
from cumulus.process.patches import patched
from cumulus.process.ranks import global_rank
from cumulus.process.signals import STOP_SIGNALS, StopFlag
from cumulus.runs.attempt import Attempt
from cumulus.runs.programs import events_of_fit
from cumulus.runs.run import Run
from cumulus.runs.standalone.script import Script
from cumulus.storage.checkpoints import SupersededError
from cumulus.tracking.events import EventLog
from cumulus.training import stopping
from cumulus.training.agreement import Ranks
from cumulus.training.cadence import Cadence
from cumulus.training.data.randomness import Generators, RandomState
from cumulus.training.fits import FoundFit, find_fit, may_be_of
from cumulus.training.options import SavingOptions
from cumulus.vram.meter import is_out_of_memory
from cumulus.vram.watch import MemoryWatch

logger = logging.getLogger("cumulus")
_script = Script()


class TrainerFit:
    """If entering it fails, it does so on all ranks, and leaves the Trainer as it was."""

    def __init__(self, trainer: Any, options: SavingOptions, given: Any) -> None:
        """`given` is the script's own `resume_from_checkpoint`."""
        self._trainer, self._options = trainer, options
        self.checkpoint_folder = given
        self.events: EventLog | None = None
        self.is_first_of_script = not _script.finished_summaries
        self._flag = StopFlag(STOP_SIGNALS)
        self._run: Run | None = None
        self._memory: MemoryWatch | None = None
        self._saved_place: object = None
        self._is_restoring = self._owes_notice = self._is_over = self._has_failed_to_save = False
        self._first_step = 0

    def __enter__(self) -> "TrainerFit":
        trainer = self._trainer
        check_version(trainer)
        with ExitStack() as stack, Generators().preserved():
            size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
            self._ranks = Ranks(size, timedelta(seconds=trainer.args.ddp_timeout))
            stack.callback(self._ranks.close)
            own = scripts_checkpoint(self.checkpoint_folder, trainer.args.output_dir)
            self._found = self._ranks.from_first(partial(self._open_run, own))
            scratch = self._found.attempt.folder.path / "staging" / self._found.store_name
            self._files = TrainerFiles(trainer, self._found.store(self._options.keep_last), self._ranks, scratch)
            stack.callback(self._files.close)
            self._loop = TrainerLoop(trainer, self, self._choose_checkpoint(own), stack)
            self._watch_memory(stack)
            if not self._flag.install():
                logger.warning("`train` is not on the main thread, so it saves periodically but not on a signal.")
            stack.callback(self._flag.uninstall)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._stack:
            if self._is_over:
                return
            if error is None:
                self._finish()
                return
            with suppress(Exception):  # The error at hand is the one to report.
                self._close_memory(oom=is_out_of_memory(error))
                if self.events is not None and isinstance(error, Exception):
                    self.events.ended("failed")
                if self._run is not None:
                    self._run.fail(error)

    def failed_to_restore(self, error: Exception) -> bool:
        return self._is_restoring and not is_out_of_memory(error)

    def has_begun(self, place: str) -> None:
        self._flag.install()  # Another callback may have taken the signal, and would stop as if training were over.
        self._first_step = step = self._trainer.state.global_step
        self._cadence = Cadence(self._options, self._ranks, self._flag, step)
        if self._is_restoring and self._ranks.is_first:
            self._found.announce_resume(place)
        self._saved_place = self._loop.place if self._is_restoring else None
        self._is_restoring = False
        if self.events is not None:
            self.events.params(description.parameters_of(self._trainer))
            self.events.tags({"cumulus.world_size": self._ranks.size})
        if number := self._cadence.signal():
            self._stop(number)

    def between_steps(self, *, may_skip: bool) -> None:
        self._flag.install()
        decision = self._cadence.after_step(self._trainer.state.global_step, may_skip=may_skip)
        if decision.signal or self._trainer.state.global_step > self._first_step:
            self._announce_differences()
        if decision.is_save_due or (decision.signal and self._saved_place != self._loop.place):
            self._save(partial(self._loop.snapshot, "training"))
        if decision.signal:
            self._stop(decision.signal)

    def in_evaluation(self, before: Snapshot | None) -> None:
        if number := self._cadence.signal():
            if before is not None and self._saved_place != self._loop.place:
                self._save(lambda: before)
            self._stop(number)

    def has_trained(self) -> None:
        """The end is saved too: if the rest of the script is cut short, its next attempt need not train again."""
        self._announce_differences()
        newest = self._found.newest
        if not (newest and newest.metadata["stage"] == "finished" and self._saved_place == self._loop.place):
            self._save(partial(self._loop.snapshot, "finished"))

    def _open_run(self, own: str | None) -> FoundFit:
        trainer, options = self._trainer, self._options
        is_foreign = own is not None and not Path(own).resolve().is_relative_to(Path(trainer.args.output_dir).resolve())
        # In a job, a script that finds its last checkpoint may keep it anywhere.
        start = own if is_foreign and Attempt.from_environment() is None else None
        marks = description.marks_of(trainer, start, _script.finished_summaries)
        self._marks = marks.named(options.name, global_rank() if self._ranks.size == 1 else 0)
        self._summary = marks.summary()
        label = {"train": [options.name, self._marks.settings["process"]]}
        self._run = run = Run(
            label,
            self._marks.settings,
            root=options.checkpoint_dir,
            resume=options.resume,
            alone=True,
            script=_script,
            resumable=partial(may_be_of, "trainer", self._marks),
        )
        try:
            found = find_fit(run, "trainer", self._marks)
            run.begin()
        except BaseException as error:
            run.fail(error)
            raise
        self.events = events_of_fit(run.attempt, found.store_name, options.name or description.title_of(trainer))
        return found

    def _choose_checkpoint(self, own: str | None) -> dict[str, Any] | None:
        """The later of the script's and ours. Returns this rank's part of ours."""
        newest, own_step = self._found.newest, self._ranks.from_first(partial(step_of, own))
        if newest is None or newest.metadata["step"] < own_step:
            if own_step > 0 and self._ranks.is_first and self._found.attempt.number > 1:
                self._found.attempt.events.note(f"the script resumed by itself at step {own_step}")
            return None
        folder, saved = self._files.open(newest)
        self.checkpoint_folder, self._is_restoring, self._owes_notice = str(folder), True, True
        if saved is None and self._ranks.is_first:
            change = f"the ranks went from {newest.metadata['ranks']} to {self._ranks.size}"
            self._found.say(f"This resume is not exact: {change}, so batches and randomness differ.")
        return saved

    def _announce_differences(self) -> None:
        if self._owes_notice:
            self._owes_notice = False
            self._found.announce_differences(self._ranks, self._loop.take_differences())

    def _save(self, snapshot: Callable[[], Snapshot]) -> None:
        step, started, randomness = self._trainer.state.global_step, time.monotonic(), RandomState(self._device)
        drawn = randomness.capture()
        try:
            self._files.commit(snapshot, {"fit": self._marks.record()} if self._ranks.is_first else {})
        except SupersededError:
            raise
        except Exception as error:  # Each filesystem has errors of its own.
            self._has_failed_to_save = True
            if self._ranks.is_first:
                self._found.say(f"Could not save step {step}: {error}. Older checkpoints are kept.")
        else:
            self._has_failed_to_save, self._saved_place = False, self._loop.place
            if self._ranks.is_first:
                self._found.attempt.events.saved(f"step {step}")
        randomness.restore(drawn)
        self._cadence.saved(step, time.monotonic() - started)

    def _finish(self) -> None:
        # After a signal the rest of the script will not get to run, so the run is not over.
        if number := self._vote_at_end():
            self._stop(number)
        self._close_memory(complete=self._trainer.state.global_step > self._first_step)
        if self._run is not None and self.events is not None:
            self.events.ended("succeeded")
            self._run.close("succeeded", "finished")
            self._run.record("completed")
            _script.finished_summaries.append(self._summary)

    def _vote_at_end(self) -> int:
        """A callback may have ended the process group."""
        return self._cadence.signal() if self._ranks.size == 1 or dist.is_initialized() else 0

    def _stop(self, number: int) -> NoReturn:
        self._is_over = True
        self._close_memory()
        if self._run is not None:
            stopping.close_stopped(self._run, number)
            step = None if self._has_failed_to_save else self._trainer.state.global_step
            stopping.announce_stop(number, step, is_scheduled=self._run.is_scheduled, requeue=self._options.requeue)
        self._ranks.wait_for_all()  # A launcher that sees one rank exit kills the others.
        stopping.exit_stopped(number)

    @property
    def _device(self) -> Any:
        return self._trainer.args.device

    def _watch_memory(self, stack: ExitStack) -> None:
        """Only a fit on a GPU has a profile."""
        trainer = self._trainer
        if self._device.type != "cuda":
            return
        workload = partial(description.workload_of, trainer)
        self._memory = memory = MemoryWatch(self._found.attempt, self._ranks.rank, self._device, workload)

        def step(original: Callable[..., Any], model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
            memory.batch_starts(inputs)
            return original(model, inputs, *others, **options)

        def enter(phase: str, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            memory.enter(phase)
            return original(*arguments, **options)

        stack.enter_context(patched(trainer, "training_step", step))
        stack.enter_context(patched(trainer.accelerator, "backward", partial(enter, "backward")))
        stack.enter_context(patched(trainer.callback_handler, "on_pre_optimizer_step", partial(enter, "optimizer")))
        stack.enter_context(patched(trainer, "evaluate", partial(enter, "validation")))

    def _close_memory(self, *, complete: bool = False, oom: bool = False) -> None:
        if self._memory is not None:
            self._memory.close(complete=complete, oom=oom)
