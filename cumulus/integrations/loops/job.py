"""`CumulusJob`: checkpoint and resume for a hand-written training loop."""

import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from cumulus.errors import CumulusError, InputError
from cumulus.integrations.loops.artifacts import Artifacts
from cumulus.integrations.loops.state import State
from cumulus.process.ranks import global_rank, world_size
from cumulus.process.signals import PreemptionFlag
from cumulus.runs.attempt import PREEMPTED_EXIT_CODE
from cumulus.runs.run import Run
from cumulus.runs.standalone.script import Script
from cumulus.storage.checkpoints import SupersededError
from cumulus.vram.meter import is_out_of_memory, meter_for

_POLL_SECONDS = 0.2

logger = logging.getLogger("cumulus")
_loops_in_script = itertools.count(1)
_script = Script()


class CumulusJob:
    """Keeps a loop's `state` safe, and hands it back as `checkpoint` when the script runs again.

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
        name = f"loop-{next(_loops_in_script)}"
        # Ranks open a run each on their own, and could not agree on passing through a finished one.
        script = _script if world_size() == 1 else None
        self._run = Run({"loop": name}, root=checkpoint_dir, resume=resume, script=script)
        self._attempt = attempt = self._run.attempt
        self._state = State(attempt, name, is_writer=self._is_writer)
        self._flag = PreemptionFlag()
        self._watcher: threading.Thread | None = None
        self._leaving = False
        self.artifacts = Artifacts(attempt)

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
        try:
            # A signal to the whole process group kills loader workers too, which surfaces here as an exception.
            if not finished and self._is_preempted():
                self._yield()
            self._end(finished, error)
            if self._flag.is_set():
                self._yield()
        finally:
            self._flag.uninstall()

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
            self._flag.wait(_POLL_SECONDS)
            if self._is_preempted():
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


def _exit_now(status: int) -> NoReturn:
    """`sys.exit` would end only the calling thread."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
