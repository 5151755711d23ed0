"""`job.state`: the last snapshot of a training loop, and its way to and from the checkpoint store."""

import logging
import operator
import os
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from cumulus.errors import InputError
from cumulus.process.ranks import launch_id, world_size
from cumulus.runs.attempt import Attempt
from cumulus.storage import snapshot

_FILES = {"torch": "state.pt", "pickle": "state.pkl"}

logger = logging.getLogger("cumulus")


class State(MutableMapping[str, Any]):
    """A dictionary that copies what is put in it. After a resume it starts as the saved state.

    A save can fall between two item assignments, so set what belongs together with one `update` or one assignment.
    Changes made inside a stored value are not noticed.
    """

    def __init__(self, attempt: Attempt, name: str, *, is_writer: bool) -> None:
        self._events = attempt.events
        self._store = attempt.checkpoints(name)
        self._is_writer = is_writer
        if is_writer:
            self._store.claim()
        # A rank that starts late must not take what rank 0 has just saved for the state to resume from.
        self._launch = f"{attempt.number} {launch_id()} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self.resumed_from = self._store.latest(lambda saved: is_writer or saved.metadata.get("launch") != self._launch)
        if self.resumed_from is not None and world_size() > 1:
            self._store.spare(self.resumed_from)  # Another rank may come for it many saves later.
        # Each change makes a new dictionary, so the saving thread needs no lock to see a consistent one.
        self._values: dict[str, Any] | None = None
        self._saved: dict[str, Any] | None = None
        self._checkpoint: dict[str, Any] | None = None
        self._saving = threading.Lock()
        self._warn_unless_loaded = self.resumed_from is not None

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        values = self._current().copy()
        del values[key]
        self._set(values)

    def update(self, values: Any = (), /, **more: Any) -> None:
        self._set({**self._current(), **self._copy(dict(values, **more))})

    def replace(self, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise InputError("state", values, "is not a dictionary", "Assign one, such as {'epoch': epoch}.")
        if self._warn_unless_loaded and self._is_writer:
            self._warn_unless_loaded = False
            assert self.resumed_from is not None
            if unread := [key for key in self.resumed_from.metadata["keys"] if key != "epoch"]:
                logger.warning(
                    "This job was resumed, but job.checkpoint was never read, so %s started from scratch. "
                    "Load them under `if job.is_resumed:`.",
                    ", ".join(unread),
                )
        self._set(self._copy(dict(values)))

    def checkpoint(self) -> dict[str, Any]:
        """The state that this attempt resumed from. The script may keep and change its tensors."""
        if self._checkpoint is None:
            self._checkpoint = self._load()
        return self._checkpoint

    def _set(self, values: dict[str, Any]) -> None:
        if self._is_writer:
            self.checkpoint()  # Later saves remove its files, and the script may read it at any time.
        self._values = values

    def _load(self) -> dict[str, Any]:
        self._warn_unless_loaded = False
        if self.resumed_from is None:
            return {}
        serializer = self.resumed_from.metadata["serializer"]
        with self.resumed_from.open(_FILES[serializer]) as stream:
            return dict(snapshot.load(stream, serializer))

    def announce_resume(self) -> None:
        if self.resumed_from is not None:
            self._events.note(f"resumed from the state{_after(self.resumed_from.metadata['epoch'])}")
            logger.warning("Resuming from %s.", self.resumed_from.location.url)

    @property
    def is_unsaved(self) -> bool:
        """An empty state never is: it must not displace a good checkpoint."""
        return self._is_writer and bool(self._values) and self._values is not self._saved

    def save(self) -> None:
        with self._saving:
            values = self._values
            if not self.is_unsaved or not values:
                return
            serializer, epoch = snapshot.serializer(), _epoch(values)
            saved = self._store.save(
                {_FILES[serializer]: lambda stream: snapshot.dump(values, stream, serializer)},
                {"serializer": serializer, "epoch": epoch, "keys": list(map(str, values)), "launch": self._launch},
            )
            self._saved = values
            self._events.saved(f"the state{_after(epoch)}", checksum=saved.files[0].crc32)

    def _current(self) -> dict[str, Any]:
        if self._values is None:
            self._values = self._saved = self._load()
        return self._values

    def _copy(self, values: dict[str, Any]) -> dict[str, Any]:
        return dict(snapshot.snapshot(values)) if self._is_writer else values


def _epoch(values: Mapping[str, Any]) -> int | None:
    """Frameworks that count epochs in fractions have no next epoch to offer."""
    epoch = values.get("epoch")
    if isinstance(epoch, float) and epoch.is_integer():
        return int(epoch)
    try:
        return operator.index(epoch)  # type: ignore[arg-type]
    except TypeError:
        return None


def _after(epoch: int | None) -> str:
    return "" if epoch is None else f" after epoch {epoch}"
