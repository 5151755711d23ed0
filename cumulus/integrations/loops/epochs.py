"""`job.epochs`: the two loops of a hand-written training, which save between batches and go on where they stopped."""

import itertools
import logging
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist

from cumulus.errors import InputError
from cumulus.integrations.loops.frames import ScriptFrames
from cumulus.integrations.loops.parts import Parts
from cumulus.integrations.loops.progress import LoopProgress
from cumulus.process.ranks import global_rank
from cumulus.process.signals import STOP_SIGNALS, StopFlag
from cumulus.runs.programs import events_of_fit
from cumulus.runs.run import Run
from cumulus.runs.standalone.script import Script
from cumulus.tracking.events import EventLog
from cumulus.tracking.parameters import flattened
from cumulus.training import attachment, stopping
from cumulus.training.agreement import Ranks
from cumulus.training.cadence import Cadence
from cumulus.training.data.batches import Iterated
from cumulus.training.data.randomness import Generators
from cumulus.training.fits import find_fit
from cumulus.training.identity import describe_loader, digest
from cumulus.training.marks import FitMarks
from cumulus.training.options import SavingOptions
from cumulus.training.saving.each_rank import EachRank
from cumulus.training.saving.writer import Draft, Writer

logger = logging.getLogger("cumulus")


class EpochBatches(Iterated):
    """The loader, for one epoch. Its length is that of a whole one."""

    start = 0
    """The batches that an earlier attempt has done, for `enumerate(batches, batches.start)`."""


class EpochLoop:
    def __init__(
        self, run: Run, script: Script, options: SavingOptions, loader: Any, given: Iterable[Any], caller: FrameType
    ) -> None:
        if not isinstance(loader, Iterable) or hasattr(loader, "forward"):
            raise InputError("loader", type(loader).__name__, "cannot be iterated", "Pass it after the epochs.")
        self._run, self._script, self._options, self._loader = run, script, options, loader
        self._parts, self._frames = Parts(given), ScriptFrames(caller)
        with self._frames.namespaces() as namespaces:
            forgotten = {name: None for values in namespaces.values() for name in self._parts.forgotten(values)}
        self._forgotten = [f"`{name}` was not passed to `epochs`, and starts anew" for name in forgotten]
        settings = {**self._parts.settings(), "loader": digest(describe_loader(loader))}
        data = getattr(loader, "dataset", loader), getattr(getattr(loader, "sampler", None), "indices", None)
        self._marks = FitMarks.take(settings, data, self._parts.weights, script.finished_summaries)
        self._length = _length(loader)
        self._flag = StopFlag(STOP_SIGNALS)
        self._epoch = self._pass = self._step = self._start = 0
        self._resumed_pass: int | None = None
        self._saved_place: object = None
        self._is_boundary, self._has_stepped, self._owes_notice = True, False, False
        self.has_stopped = False

    def run(
        self, epochs: Iterable[Any], began: Callable[[EventLog], None], before_stop: Callable[[], None]
    ) -> Iterator[tuple[Any, EpochBatches]]:
        """`began` gets the log for this loop's metrics."""
        self._before_stop = before_stop
        self._frames.loop_begins()
        with ExitStack() as stack:
            self._open(stack)
            began(events := self._describe())
            if not self._resume():
                try:
                    yield from self._epochs(epochs)
                except GeneratorExit:
                    if self._frames.has_left_by_break():
                        self._finish(events)
                    raise
                self._finish(events)
            else:
                self._announce_differences()
                if self._ranks.is_first:
                    events.ended("succeeded")
            # After a signal the rest of the script will not get to run, so the run is not over.
            if number := self._cadence.signal():
                self._stop(number)

    def _finish(self, events: EventLog) -> None:
        if self._has_stepped:
            self._count_batch()
        self._pass = 0
        self._announce_differences()
        self._writer.write_now(self._draft("finished"))
        if self._ranks.is_first:
            events.ended("succeeded")

    def _describe(self) -> EventLog:
        title = self._options.name or self._parts.title
        events = events_of_fit(self._found.attempt, self._found.store_name, title)
        if self._ranks.is_first:
            values = {"seed": self._marks.signs["seed"], "batch_size": getattr(self._loader, "batch_size", None)}
            values = flattened({**values, **self._parts.parameters()})
            events.params({name: value for name, value in values.items() if value is not None})
        return events

    def _open(self, stack: ExitStack) -> None:
        stack.callback(self._pass_signal_on)
        stack.callback(self._script.finished_summaries.append, self._marks.summary())
        stack.enter_context(attachment.left_to(self))
        with Generators().preserved():
            self._ranks = Ranks(dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1, None)
            stack.callback(self._ranks.close)
            self._marks = self._marks.named(self._options.name, global_rank() if self._ranks.size == 1 else 0)
            self._found = found = self._ranks.from_first(partial(find_fit, self._run, "epochs", self._marks))
            layout = EachRank(self._ranks)
            stack.callback(layout.close)
            events = found.attempt.events if self._ranks.is_first else None
            self._writer = Writer(found.store(self._options.keep_last), layout, events)
            stack.callback(self._writer.close)
        self._progress = LoopProgress(self._loader, self._parts, self._frames, self._ranks)
        stack.callback(self._progress.close)
        for handle in self._parts.on_step(partial(setattr, self, "_has_stepped", True)):
            stack.callback(handle.remove)
        if not self._flag.install():
            logger.warning("The loop is not on the main thread, so it saves periodically but not on a signal.")
        stack.callback(self._flag.uninstall)
        if self._forgotten and self._ranks.is_first and found.newest is None:
            found.say(f"A resume would not be exact: {'; '.join(self._forgotten)}.")

    def _resume(self) -> bool:
        """Returns whether an earlier attempt has finished the loop."""
        newest = self._found.newest
        self._step = newest.metadata["step"] if newest else 0
        self._cadence = Cadence(self._options, self._ranks, self._flag, self._step)
        if newest is None:
            return False
        saved, is_same = newest.metadata, self._progress.read(newest)
        self._epoch, self._start = saved["epoch"], saved["batch"] if is_same else 0
        self._resumed_pass = saved["pass"] if self._start else None
        self._saved_place, self._owes_notice = (self._step, self._epoch, saved["pass"]), True
        self._progress.differences += self._forgotten
        is_finished: bool = saved["stage"] == "finished"
        if self._ranks.is_first:
            place = f"epoch {self._epoch}, batch {self._start} (step {self._step})"
            self._found.announce_resume("the end of this loop" if is_finished else place)
        if self._resumed_pass is None:
            self._progress.restore()
        else:
            self._progress.restore_before_epoch()
        return is_finished

    def _epochs(self, epochs: Iterable[Any]) -> Iterator[tuple[Any, EpochBatches]]:
        for epoch in itertools.islice(epochs, self._epoch, None):
            batches, self._pass = EpochBatches(self._loader, self._batches), 0
            if self._resumed_pass is None:
                self._between_batches(may_skip=False)
            else:
                batches.start = self._start
            self._progress.epoch_starts()
            yield epoch, batches
            self._epoch += 1
            if self._resumed_pass is not None:
                self._resumed_pass = None
                self._progress.differences.append("the script did not go on with the batches of the resumed epoch")
        self._pass = 0

    def _batches(self) -> Iterator[Any]:
        self._pass += 1
        if self._resumed_pass is not None and self._pass < self._resumed_pass:
            return iter(self._loader)  # Such as a look at the first batch.
        self._progress.note_variables()
        if self._resumed_pass is not None:
            self._resumed_pass = None
            self._progress.restore()
        return self._watched(iter(self._progress.batches))

    def _watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        for count, batch in enumerate(batches, 1):
            self._is_boundary = self._has_stepped = False
            yield batch
            del batch
            if self._owes_notice:
                self._progress.check_counters(count)
            if count > 1:
                self._announce_differences()
            self._count_batch()
            self._between_batches(may_skip=self._progress.batches.position != self._length)

    def _count_batch(self) -> None:
        # Gradients are not saved, so a save waits until an optimizer has used them.
        self._is_boundary = self._has_stepped or not self._parts.optimizers
        self._step += self._is_boundary
        self._has_stepped = False
        self._progress.settle()

    def _between_batches(self, *, may_skip: bool) -> None:
        if self._has_stepped:  # The script has left the batches early, or has stepped after the last one.
            self._count_batch()
        if not self._is_boundary:
            return
        number, is_due = self._cadence.after_step(self._step, is_busy=self._writer.is_busy, may_skip=may_skip)
        if number:
            if self._step and self._saved_place != self._place:
                self._writer.write_now(self._draft("training"))
            self._stop(number)
        if is_due:
            self._writer.write_later(self._writer.copy(self._draft("training")))
            self._cadence.saved(self._step, self._writer.copy_seconds)

    @property
    def _place(self) -> object:
        return self._step, self._epoch, self._pass

    def _draft(self, stage: str) -> Draft:
        file, facts = self._progress.take_down(in_use=self._pass > 0)
        batch = self._progress.batches.position if self._pass else 0
        place = {"stage": stage, "step": self._step, "epoch": self._epoch, "pass": self._pass, "batch": batch}
        self._saved_place = self._place
        return Draft(file, {**facts, **place, "fit": self._marks.record()})

    def _announce_differences(self) -> None:
        if self._owes_notice:
            self._owes_notice = False
            self._found.announce_differences(self._ranks, self._progress.differences)

    def _stop(self, number: int) -> None:
        self._announce_differences()
        self._writer.close()
        self.has_stopped = True
        self._before_stop()
        stopping.close_stopped(self._run, number)
        if self._ranks.is_first:
            step = None if self._writer.has_failed else self._step
            stopping.announce_stop(number, step, is_scheduled=self._run.is_scheduled, requeue=self._options.requeue)
        self._ranks.wait_for_all()  # A launcher that sees one rank exit kills the others.
        stopping.exit_stopped(number)

    def _pass_signal_on(self) -> None:
        """The script has left the loop before it could act on a signal."""
        if self._flag.received and not self.has_stopped:
            signal.raise_signal(self._flag.received)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
