"""Committing a run's checkpoints to its store."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from cumulus.storage.checkpoints import CheckpointStore, SupersededError
from cumulus.storage.locations import Location
from cumulus.tracking.events import EventLog
from cumulus.training.saving.background import Background
from cumulus.training.saving.layouts import SingleFile

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class Draft:
    state: dict[str, Any]
    metadata: dict[str, Any]
    pinned: bool = False


class Writer:
    """A save that fails is reported, and training goes on: the older checkpoints still stand."""

    def __init__(self, store: CheckpointStore, layout: SingleFile, events: EventLog | None) -> None:
        self._store, self._layout, self._events = store, layout, events
        self._background = Background()
        self.copy_seconds = 0.0
        self.newest: Location | None = None
        self.has_failed = False
        """Whether the last write that has ended did."""

    @property
    def is_busy(self) -> bool:
        return self._background.is_busy

    def copy(self, draft: Draft) -> Draft:
        """A draft that further training does not change. It is valid until the next copy."""
        if not self._layout.is_writer:
            return Draft({}, draft.metadata, draft.pinned)
        self.wait()
        started = time.monotonic()
        copied = Draft(self._background.copy(draft.state), draft.metadata, draft.pinned)
        self.copy_seconds = time.monotonic() - started
        return copied

    def write_later(self, copied: Draft) -> None:
        if self._layout.is_writer:
            self._background.start(partial(self._commit, copied))

    def write_now(self, draft: Draft) -> None:
        """Straight from the live tensors."""
        self.wait()
        if self._layout.is_writer:
            self._commit(draft)

    def wait(self) -> None:
        self._background.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._background.release()

    def report(self, step: int, error: Exception) -> None:
        self.has_failed = True
        message = f"Could not save step {step} in {self._store.location.url}: {error}. Older checkpoints are kept."
        logger.error(message)
        if self._events is not None:
            self._events.note(message)

    def _commit(self, draft: Draft) -> None:
        step = draft.metadata["step"]
        try:
            self.newest = self._layout.commit(self._store, draft.state, draft.metadata, draft.pinned)
        except SupersededError:
            raise
        except Exception as error:  # Each filesystem has errors of its own.
            self.report(step, error)
        else:
            self.has_failed = False
            if self._events is not None:
                self._events.saved(f"step {step}")
