"""One `fit` on one rank, from the meeting of the ranks until it finishes or stops."""

import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cumulus.errors import InputError, hide_passwords
from cumulus.process.ranks import global_rank
from cumulus.process.signals import StopFlag
from cumulus.runs.run import Run
from cumulus.runs.standalone.script import Script
from cumulus.training.agreement import Ranks
from cumulus.training.data.randomness import Generators
from cumulus.training.marks import FitMarks
from cumulus.training.saving import left_out
from cumulus.training.saving.files import KEY, MAIN_FILE
from cumulus.training.saving.writer import Draft, Writer
from cumulus.vram.meter import is_out_of_memory
from cumulus.vram.watch import MemoryWatch
from lightning_cumulus.adapter import Internals
from lightning_cumulus.options import Options
from lightning_cumulus.profiling import watch_memory
from lightning_cumulus.run import RunFinder, traits_of
from lightning_cumulus.saving import Saving
from lightning_cumulus.state.best_models import BestModels
from lightning_cumulus.state.models import kind_of_model
from lightning_cumulus.state.progress import Progress, Stage
from lightning_cumulus.tracking import Tracker

_PHASES = {
    "on_before_backward": "backward",
    "on_before_optimizer_step": "optimizer",
    "on_validation_start": "validation",
}

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class FitRequest:
    """What the script has asked for."""

    script: Script
    marks: FitMarks
    ckpt_path: object
    weights_only: bool | None


class Fit:
    """It is made once the process group exists, and before any logger has started a run."""

    def __init__(
        self, internals: Internals, options: Options, flag: StopFlag, request: FitRequest, *, attached: bool
    ) -> None:
        """`attached` means that the script has no callback."""
        self._internals, self._trainer, self._options, self._flag = internals, internals.trainer, options, flag
        self._script, self._trusts_ckpt_path = request.script, request.weights_only is False
        self._ckpt_path, self._is_attached = _normalised(request.ckpt_path), attached
        self.ranks = Ranks(self._trainer.world_size, internals.collective_timeout())
        self._model = kind_of_model(internals)(internals, self.ranks)
        self._layout = self._model.layout()
        self._best_models = BestModels(internals, self.ranks)
        self._progress = Progress(internals, self.ranks, self._model, options, flag)
        self._run: Run | None = None
        self._tracker: Tracker | None = None
        self._loaded: dict[str, Any] = {}
        self._rank_state: dict[str, Any] | None = None
        self._where = self._model_layout = ""
        self._has_trained = self.is_restoring = False
        self.saving: Saving | None = None
        self.memory: MemoryWatch | None = None
        # Processes of one launch that do not train together are separate runs.
        self._marks = request.marks.named(options.name, global_rank() if self.ranks.size == 1 else 0)
        self._identity = traits_of(self._trainer, internals.given_loaders())
        self._open()
        if self._tracker is not None:
            self._tracker.reattach_loggers()
        internals.choose_checkpoint(self._choose_checkpoint)
        internals.replace_training(self._train, sanity_check=lambda: self._rank_state is None)

    def finish(self) -> None:
        self._close(lambda run: run.close("succeeded", "finished"), complete=self._has_trained)
        if self._run is not None:
            self._run.record("completed")

    def stop(self, number: int) -> None:
        """The checkpoint is durable on all ranks."""
        by_keyboard = number == signal.SIGINT
        if self._run is not None and not by_keyboard:
            self._run.record("preempted")
        self._close(Run.interrupt if by_keyboard else lambda run: run.close("preempted", "preempted"))
        if self._tracker is not None and not by_keyboard:
            self._tracker.pause_loggers()

    def fail(self, error: BaseException) -> None:
        if self.is_restoring and self.ranks.is_first and isinstance(error, Exception):
            logger.error(
                "Could not resume from %s. The script must build the model and the optimizers as they were when that "
                "was saved; `on_load_checkpoint` can add what training had added.%s",
                self._where,
                self._how_to_start_afresh(),
            )
        if self.saving is not None:
            with suppress(Exception):  # The error at hand is the one to report.
                self.saving.writer.close()
        with suppress(Exception):
            self._close(partial(Run.fail, error=error), oom=is_out_of_memory(error))

    def _close(self, end: Callable[[Run], None], *, complete: bool = False, oom: bool = False) -> None:
        self._progress.close()
        with ExitStack() as last:
            if self._run is not None:
                last.callback(end, self._run)
            if self.memory is not None:
                self.memory.close(complete=complete, oom=oom)
            if self._tracker is not None:
                self._tracker.flush()

    def last_checkpoint(self) -> str | None:
        """All ranks call this."""
        written = self.saving and self.saving.writer.newest
        folder = written or (self.opened.newest and self.opened.newest.location)
        return self.ranks.from_first(lambda: folder and (folder / MAIN_FILE).address)

    def leave_ranks(self) -> None:
        """A launcher that sees one rank exit kills the others, so none leaves before all are done."""
        self.ranks.wait_for_all()
        self._layout.close()
        self.ranks.close()

    def _open(self) -> None:
        def open_on_first() -> Any:
            finder = RunFinder(self._options, self._script, self._marks, self._identity)
            self._run, opened = finder.open(model_layout=self._model_layout, ckpt_path=self._ckpt_path)
            return opened

        with Generators().preserved():
            self.opened = self.ranks.from_first(open_on_first)
        self._progress.expect_resume(self.opened.newest is not None)
        if self.opened.attempt.number > 1:
            self._internals.allow_saving_config_again()
        if self.ranks.is_first:
            self._tracker = Tracker(self._internals, self.opened.attempt, self.opened.store_name)

    def _choose_checkpoint(self, path: Any, load: Callable[[], dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
        self._settle_run()
        self.memory = watch_memory(
            self._trainer, self.opened.attempt, self.ranks.rank, has_workload=self._model.has_workload
        )
        self._internals.watch_hooks(self._hear)
        if self._tracker is not None:
            self._tracker.remember_loggers()
        later = self._later_checkpoint(path, load)
        if (newest := self.opened.newest) is None:
            self._where, checkpoint = str(path), later or load()
            self._accept(checkpoint, is_own=False, base=dict)
        else:
            self._where, self.is_restoring = (newest.location / MAIN_FILE).address, True
            with Generators().preserved():
                checkpoint = self._layout.read(newest)
            self._accept(checkpoint, is_own=True, base=lambda: load()["state_dict"] if path else {})
            self._progress.note_differences(self._best_models.keep(checkpoint))
            self._progress.note_differences(self._marks.doubts(newest) if self.ranks.is_first else [])
            self._internals.restore_after_finders(self._where, self._loaded)
        self._progress.expect_resume(self._rank_state is not None)
        return (self._where if checkpoint else path), dict(checkpoint)

    def _later_checkpoint(self, path: Any, load: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
        """A script that resumes by itself, and never asked for our checkpoints, must lose no work to them."""
        newest = self.opened.newest
        if not (self._is_attached and path and newest) or newest.metadata["stage"] == "finished":
            return None
        try:
            with Generators().preserved():
                checkpoint = load()
        except Exception as error:  # Lightning's own save can be cut short.
            logger.warning("The script's checkpoint %s cannot be read: %s", path, error)
            checkpoint = {}
        step = -self.ranks.largest(-int(checkpoint.get("global_step", 0)))[0]
        if step <= newest.metadata["step"]:
            return None
        self.opened = replace(self.opened, newest=None)
        if self.ranks.is_first:
            self.opened.attempt.events.note(
                f"resumed at step {step} from the script's own {path}, which is later than Cumulus's checkpoint; "
                "that is only as exact as Lightning's own resume"
            )
        return checkpoint

    def _settle_run(self) -> None:
        """Only now are the layers there that `setup` and `configure_model` build. Other ones mean another run."""
        self._model_layout = self.ranks.from_first(self._model.shapes)
        newest = self.opened.newest
        if newest is not None and newest.metadata["layout"] != self._model_layout:
            if self._run is not None:
                logger.warning("Not resuming %s, since the model's parameter shapes differ.", newest.location.url)
                self._run.close("preempted", "not resumed, since the model has changed")
            self._open()

    def _accept(self, checkpoint: dict[str, Any], *, is_own: bool, base: Callable[[], dict[str, Any]]) -> None:
        """Make a checkpoint of ours fit for Lightning. `base` gives the weights that the run had started from."""
        if KEY not in checkpoint:
            return
        if "state_dict" not in checkpoint:  # A sharded strategy has already loaded the script's `ckpt_path`.
            logger.warning("With this strategy, a resume from a ckpt_path is only as exact as Lightning's own.")
            del checkpoint[KEY]
            return
        self._rank_state = self._progress.rank_state(checkpoint, self._where, trusted=is_own or self._trusts_ckpt_path)
        saved = checkpoint[KEY] = {**checkpoint[KEY], "is_own": is_own}
        if not is_own and saved["stage"] == "finished":
            self._rank_state = None  # The script asks for more training, which Lightning begins by itself.
        if saved["left_out"]:
            weights = self._trainer.lightning_module.state_dict() | base()
            left_out.fill(checkpoint["state_dict"], saved["left_out"], weights)
        if self._rank_state is not None:
            self._progress.prepare(checkpoint)
        self._loaded = checkpoint

    def _hear(self, hook: str, *arguments: Any) -> None:
        if self.memory is not None:
            if hook == "on_train_batch_start":
                self.memory.batch_starts(arguments[0])
            elif hook in _PHASES:
                self.memory.enter(_PHASES[hook])
        if self.saving is not None:
            self.saving.hear(hook)

    def _train(self, lightnings_loop: Callable[[], None]) -> None:
        internals, attempt = self._internals, self.opened.attempt
        self._progress.note_start(self._loaded, self._where)
        store = self.opened.store(self._options.keep_last)
        writer = Writer(store, self._layout, attempt.events if self.ranks.is_first else None)
        self.saving = Saving(
            internals, self._options, self.ranks, self._flag, writer, self._draft, may_fail=not self._is_attached
        )
        internals.watch_batches(before=self._before_batch, after=self._after_batch)
        if self._tracker is not None:
            self._tracker.log_parameters()
            internals.watch_metrics(self._tracker.receive)
        if self._rank_state is None:
            self._loaded.clear()
            lightnings_loop()
        elif (stage := self._resume(self._rank_state)) != "finished":
            internals.continue_training(after_batch=stage == "after_batch")
        self.saving.finish()

    def _resume(self, state: dict[str, Any]) -> Stage:
        assert self.saving is not None
        stage = self._progress.take_up(self._loaded, state)
        self._loaded.clear()
        state.clear()
        if self.opened.newest is not None:
            self.saving.is_saved_at(stage)
        self.is_restoring = False
        notices = self._progress.notices()
        if self.ranks.is_first:
            self._announce_resume(stage, notices)
        self.saving.stop_if_asked(stage)
        return stage

    def _announce_resume(self, stage: Stage, notices: list[str]) -> None:
        place = f"epoch {self._trainer.current_epoch}, batch {self._internals.batches_done}"
        place = "the end of this fit" if stage == "finished" else f"{place} (step {self._trainer.global_step})"
        logger.warning("Resuming at %s from %s.%s", place, hide_passwords(self._where), self._how_to_start_afresh())
        self.opened.attempt.events.note(f"resumed at {place}")
        for notice in notices:
            self.opened.say(notice)

    def _how_to_start_afresh(self) -> str:
        return "" if self.opened.is_scheduled or not self.opened.newest else " CUMULUS_RESUME=0 starts afresh."

    def _before_batch(self) -> None:
        assert self.saving is not None
        self._progress.attributes()
        self.saving.before_batch()

    def _after_batch(self) -> None:
        assert self.saving is not None
        self._has_trained = True
        self._progress.buckets.settle()
        if self._tracker is not None:
            self._tracker.flush_if_due()
        self.saving.after_batch()

    def _draft(self, stage: Stage, pinned: bool) -> Draft:
        if self._tracker is not None:
            self._tracker.flush()
        metadata = {
            "stage": stage,
            "epoch": self._trainer.current_epoch,
            "batch": self._internals.batches_done,
            "step": self._trainer.global_step,
            "layout": self._model_layout,
            "fit": self._marks.record(),
            "ckpt_path": self.opened.newest.metadata["ckpt_path"] if self.opened.newest else self._ckpt_path,
            "own_folders": [
                self.opened.attempt.checkpoint_url,
                *(str(callback.dirpath) for callback in self._internals.model_checkpoints()),
            ],
        }
        return Draft(self._progress.take_down(stage), metadata, pinned)


def check_strategy(internals: Internals, options: Options) -> None:
    if not kind_of_model(internals).shows_parameters and (options.skip_parameters or options.skip_frozen):
        problem = "hides the parameters that skip_parameters and skip_frozen would leave out"
        fix = "Drop those options, or use strategy='cumulus_sharded' or ModelParallelStrategy."
        raise InputError("strategy", type(internals.trainer.strategy).__name__, problem, fix)
    if options.keep_epochs and internals.has_engine and internals.trainer.accumulate_grad_batches > 1:
        problem = "cannot be kept, since DeepSpeed accumulates gradients across the end of an epoch"
        raise InputError("keep_epochs", options.keep_epochs, problem, "Keep them with a ModelCheckpoint.")


def _normalised(ckpt_path: Any) -> str | None:
    text = os.fspath(ckpt_path) if ckpt_path else None
    return text if text is None or text in ("last", "hpc", "best") or "://" in text else os.path.realpath(text)
