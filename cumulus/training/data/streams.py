"""A stream of the `datasets` package in a stateful loader.

Once it has been given a state, it starts from there in every epoch, unless the script calls its `set_epoch`.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from cumulus.training.data import iterators
from cumulus.training.data.loaders import Observer, Pass, ReplayedLoader, StatefulLoader, resumable

_START = "_starting_state_dict"
_DEEPEST_SEARCH = 4
_MOST_ITEMS_SEARCHED = 64


def resumable_loader(loader: Any, observer: Observer) -> ReplayedLoader:
    stand_in = resumable(loader, observer)
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return _StatefulStream(loader, observer) if is_stream and isinstance(stand_in, StatefulLoader) else stand_in


class _StatefulStream(StatefulLoader):
    """Only the interrupted epoch starts from the saved state."""

    _has_resumed = False

    def _open(self, current: Pass) -> Iterator[Any]:
        had_resumed, self._has_resumed = self._has_resumed, self._own_state is not None
        if not had_resumed or not (streams := list(_streams(self.loader.dataset, _DEEPEST_SEARCH))):
            return super()._open(current)
        for stream in streams:
            setattr(stream, _START, None)
        if not iterators.has_workers_running(self.loader):
            return super()._open(current)
        # Each has a copy of its own. New ones draw a seed, which those that go on would not have.
        iterators.end_workers(self.loader)
        with self._generators.preserved():
            return super()._open(current)


def _streams(value: Any, depth: int) -> Iterator[Any]:
    """A script's own dataset may hold one, and pass the state on to it."""
    parts = vars(value) if isinstance(value, IterableDataset) else value
    if isinstance(parts, dict) and _START in parts:
        yield value
    elif depth and isinstance(parts, dict | list | tuple) and len(parts) <= _MOST_ITEMS_SEARCHED:
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _streams(part, depth - 1)
