"""`CumulusJob`: checkpoint and resume for a hand-written training loop."""

import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from cumulus.errors import CumulusError, InputError
from cumulus.integrations.loops.artifacts import Artifacts
from cumulus.integrations.loops.state import State
from cumulus.process.exits import at_exit
from cumulus.process.ranks import global_rank, world_size
from cumulus.process.signals import PreemptionFlag
from cumulus.runs.attempt import PREEMPTED_EXIT_CODE
from cumulus.runs.run import Run
from cumulus.runs.standalone.script import Script
from cumulus.storage.checkpoints import SupersededError
from cumulus.training import attachment
from cumulus.training.options import SavingOptions, check_count
from cumulus.vram.meter import is_out_of_memory, meter_for

if TYPE_CHECKING:
    from cumulus.integrations.loops.epochs import EpochBatches, EpochLoop

_POLL_SECONDS = 0.2

logger = logging.getLogger("cumulus")
_loops_in_script = itertools.count(1)
_script = Script()
_unclosed: list["CumulusJob"] = []
"""Those that have run `epochs` outside a block. A generator is not told whether `break` or an error has ended it."""


class CumulusJob:
    """Keeps a hand-written loop safe from eviction. `epochs` does all of that, and resumes exactly.

    In a `with` block it keeps the loop's own `state`, and hands it back as `checkpoint` when the script runs again.
    On SIGTERM or SIGUSR1 the last state is saved and the process exits with status 75, wherever the loop is. The state
    is also saved every `save_every_seconds`, and when the block ends. Only rank 0's state is kept.

    Outside a scheduled job, running an interrupted command again resumes it, unless `resume` is False.
    """

    def __init__(
        self,
        *,
        checkpoint_dir: "str | os.PathLike[str] | None" = None,
        save_every_seconds: float = 60.0,
        resume: bool = True,
    ) -> None:
        if not isinstance(save_every_seconds, int | float) or not save_every_seconds >= 0:
            raise InputError("save_every_seconds", save_every_seconds, "is not a duration", "Use 0 or more seconds.")
        self._save_every_seconds = save_every_seconds
        self._is_writer = global_rank() == 0
        _close_left_jobs(None)
        name = f"loop-{next(_loops_in_script)}"
        # Ranks open a run each on their own, and could not agree on passing through a finished one.
        script = _script if world_size() == 1 else None
        self._run = Run({"loop": name}, root=checkpoint_dir, resume=resume, script=script)
        self._attempt = attempt = self._run.attempt
        self._state = State(attempt, name, is_writer=self._is_writer)
        self._flag = PreemptionFlag()
        self._watcher: threading.Thread | None = None
        self._leaving = False
        self._loop: EpochLoop | None = None
        self._has_stopped = False
        self._block = ExitStack()
        self.artifacts = Artifacts(attempt)

    def epochs(
        self,
        epochs: int | Iterable[Any],
        loader: Iterable[Any],
        *parts: Any,
        every_n_steps: int | None = None,
        name: str | None = None,
    ) -> Iterator[tuple[Any, "EpochBatches"]]:
        """Each epoch that is left, with the batches that are left of it.

            for epoch, batches in CumulusJob().epochs(10, loader, model, optimizer, scheduler):
                for batch in batches: ...

        It saves between two optimizer steps: the `parts`, the position in the data, the random state of every rank,
        and the numbers that the loop has changed in the script's variables. `name` tells it from other loops.
        """
        from cumulus.integrations.loops.epochs import EpochLoop

        if not isinstance(epochs, Iterable):
            check_count("epochs", epochs, least=0)
            epochs = range(epochs)
        seconds = max(self._save_every_seconds, sys.float_info.min)
        options = SavingOptions.checked(name=name, every_n_steps=every_n_steps, every_seconds=seconds)
        caller = sys._getframe(1)
        return self._iterate(EpochLoop(self._run, _script, options, loader, parts, caller), epochs)

    def _iterate(self, loop: "EpochLoop", epochs: Iterable[Any]) -> Iterator[tuple[Any, "EpochBatches"]]:
        if self._watcher is None and self not in _unclosed:
            self._run.begin()
            meter_for(self._attempt)
            _unclosed.append(self)
            at_exit(_close_left_jobs)
        self._loop = loop
        try:
            yield from loop.run(epochs, partial(setattr, self.artifacts, "_curves"), self._before_stop)
        finally:
            self._loop = None

    def _before_stop(self) -> None:
        self._has_stopped = True
        meter_for(self._attempt).record()
        self._try_to_save()

    @property
    def job_id(self) -> str:
        return self._attempt.run_id

    @property
    def is_resumed(self) -> bool:
        """Whether an earlier attempt left a state."""
        return self._state.resumed_from is not None

    @property
    def checkpoint(self) -> dict[str, Any]:
        """The state that an earlier attempt left, with its tensors on the CPU. Empty on a fresh start."""
        return self._state.checkpoint()

    @property
    def start_epoch(self) -> int:
        """The epoch after the saved one, since state is set once an epoch is over. 0 if none was saved."""
        saved = self._state.resumed_from
        return 0 if saved is None or saved.metadata["epoch"] is None else int(saved.metadata["epoch"]) + 1

    @property
    def state(self) -> State:
        """What is saved. Assigning copies it at once, so later training steps do not leak into it."""
        return self._state

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if self._watcher is None:
            raise CumulusError("Nothing would save this state. Set it inside `with CumulusJob() as job:`.")
        self._state.replace(values)

    def complete(self) -> None:
        """Save the state now, and note that training is over. Optional, and safe to call on one rank only."""
        if self._is_writer:
            self._state.save()
            self._attempt.events.note("training complete")

    def __enter__(self) -> "CumulusJob":
        if not self._flag.install():
            logger.warning("CumulusJob is not on the main thread, so it saves periodically but not on a signal.")
        if self._is_writer:
            self._state.announce_resume()
        self._block.callback(self._flag.uninstall)
        self._block.enter_context(attachment.left_to(self))
        self._run.begin()
        meter_for(self._attempt)
        self._leaving = False
        self._watcher = threading.Thread(target=self._watch, name="cumulus watcher", daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        assert self._watcher is not None
        finished = error is None or (isinstance(error, SystemExit) and not error.code)
        self._leaving = True
        self._flag.wake()
        self._watcher.join()
        self._watcher = None
        with self._block:
            if self._has_stopped:
                return
            # A signal to the whole process group kills loader workers too, which surfaces here as an exception.
            if not finished and self._is_preempted():
                self._yield()
            self._end(finished, error)
            if self._flag.is_set():
                self._yield()

    def _end(self, finished: bool, error: BaseException | None) -> None:
        meter_for(self._attempt).conclude(complete=finished, oom=is_out_of_memory(error))
        self._state.save()
        if self._flag.is_set():
            return  # The rest of the script has not run, so the run is not over.
        if error is None or finished:
            self._run.record("completed")
            self._run.close("succeeded", "finished")
        elif isinstance(error, KeyboardInterrupt):
            self._run.interrupt()
        else:
            self._run.fail(error)

    def _watch(self) -> None:
        last_save = -float("inf")
        while not self._leaving:
            is_signalled = self._flag.wait(_POLL_SECONDS)
            if self._loop is not None or self._has_stopped:  # It stops by itself, between two steps.
                time.sleep(_POLL_SECONDS * is_signalled)
            elif self._is_preempted():
                self._yield()
            if self._state.is_unsaved and time.monotonic() - last_save >= self._save_every_seconds:
                last_save = time.monotonic()
                self._try_to_save()

    def _try_to_save(self) -> None:
        try:
            self._state.save()
        except SupersededError as error:
            logger.error("%s Stopping.", error)
            _exit_now(1)
        except Exception as error:  # Whatever the store raises, the older checkpoints stand and training can go on.
            logger.error("Could not save the state: %s", error)

    def _is_preempted(self) -> bool:
        return self._flag.is_set() or self._run.has_stopping_rank

    def _yield(self) -> NoReturn:
        try:
            self._run.stop_other_ranks()
            meter_for(self._attempt).record()
            if self._is_writer:
                self._try_to_save()
                self._run.record("preempted")
                self._run.close("preempted", "preempted")
                if not self._run.is_scheduled:
                    logger.warning("Preempted. Run the same command again to resume.")
            else:
                self._run.await_first_rank()
        finally:
            _exit_now(PREEMPTED_EXIT_CODE)


def _close_left_jobs(failure: str | None) -> None:
    """When the script goes on to another job, or ends."""
    while _unclosed:
        if (job := _unclosed.pop())._has_stopped:
            continue
        meter_for(job._attempt).conclude(complete=not failure, oom=is_out_of_memory(getattr(sys, "last_value", None)))
        job._run.close("failed" if failure else "succeeded", failure or "finished")
        if not failure:
            job._run.record("completed")


def _exit_now(status: int) -> NoReturn:
    """`sys.exit` would end only the calling thread."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
