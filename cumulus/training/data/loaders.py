"""One loader, iterated exactly as it would be anyway, with a record from which its epoch can be continued."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils._pytree import tree_leaves

from cumulus.training.data import iterators
from cumulus.training.data.attributes import LoaderAttributes
from cumulus.training.data.randomness import DrawLog, Generators, States, find_generators
from cumulus.training.data.workers import UNREACHABLE, Workers, shielding_workers

_SAMPLERS_THAT_DRAW_ONCE = (
    *(data.RandomSampler, data.SequentialSampler, data.DistributedSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
)


@dataclass(frozen=True)
class Observer:
    """How a loader that is being put back talks to the training loop."""

    differs: Callable[[str], None]
    should_stop: Callable[[], bool]
    counted: Callable[[range], Iterable[int]]
    """Wraps the batches that are replayed, as a progress bar does."""


@dataclass
class Pass:
    """One iteration over a loader."""

    start: States
    attributes: dict[str, Any]
    tape: DrawLog = field(default_factory=DrawLog)
    consumed: int = 0
    exhausted: bool = False
    first_digest: int | None = None
    """Of the first batch, or of its indices: tells whether a repeated pass has the same order."""


def resumable(loader: Any, observer: Observer) -> "ReplayedLoader":
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulLoader(loader, observer)
    if not iterators.is_plain(loader):
        return ReplayedLoader(loader, observer)
    if isinstance(loader.dataset, data.IterableDataset):
        return PlainLoader(loader, observer)
    return IndexedLoader(loader, observer)


class ReplayedLoader:
    """Any iterable. It is put back by iterating it again, with the same randomness, and dropping what was seen."""

    def __init__(self, loader: Any, observer: Observer) -> None:
        self.loader = loader
        self.dormant = False
        """A trainer may build an iterator before it restores anything. While this is set, that one loads nothing."""
        self._observer = observer
        self._workers = Workers(loader)
        self._generators = Generators(find_generators(loader=loader))
        self._taped = self._generators.quick()
        self._attributes = self._follow_attributes()
        self._pass: Pass | None = None
        self._interrupted: Pass | None = None
        self._birth: States | None = None
        """The generators when persistent workers were started. Starting them takes a seed, and reusing them none."""

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.dormant:
            return iter(())
        if self._pass is not None:
            self._workers.end_pass(self._pass.consumed, self._pass.exhausted)
        interrupted, self._interrupted = self._interrupted, None
        if interrupted is not None:
            self._attributes.restore(interrupted.attributes)
            self._generators.restore(interrupted.start)
            self._pass = interrupted
        elif self._pass is None or not self._is_one_shot():
            self._pass = Pass(self._generators.capture(), self._attributes.changes(), self._new_tape())
        if self._workers.persistent and self._birth is None:
            self._birth = self._pass.start
        with shielding_workers():
            iterator = self._open(self._pass)
        if interrupted is not None:
            self._catch_up(iterator, interrupted)
        return self._batches(iterator, self._pass)

    def state(self, *, in_use: bool) -> dict[str, Any]:
        """`in_use` says whether the current pass goes on. If not, only what the next one depends on is kept."""
        workers = self._workers.at_start
        if self._pass is not None and not in_use:
            workers = self._workers.states_after_pass(self._pass.consumed, self._pass.exhausted)
        elif self._pass is not None and self._skips_samples():
            workers = self._workers.states_at(self._pass.consumed)
        return {
            "pass": {**vars(self._pass), "tape": vars(self._pass.tape)} if in_use and self._pass else None,
            "attributes": {} if in_use else self._attributes.changes(),
            "generators": Generators(find_generators(loader=self.loader)).capture(),
            "birth": self._birth,
            "worker_count": self._workers.count,
            "workers": workers,
        }

    def load(self, state: dict[str, Any]) -> None:
        """The next iterator continues the saved pass. Call `restore_generators` once it is built."""
        differs = self._observer.differs
        self._attributes.restore(state["attributes"])
        self._birth = state["birth"] if self._workers.persistent else None
        self._pass = None
        if saved := state["pass"]:
            self._interrupted = Pass(**{**saved, "tape": DrawLog(**{**saved["tape"], "cursor": 0})})
            if self._interrupted.tape.overflowed:
                differs("a loader draws from a generator that training uses too, so this epoch's order may differ")
        if state["worker_count"] == self._workers.count:
            self._workers.at_start = state["workers"]
        else:
            differs(
                f"a loader went from {state['worker_count']} to {self._workers.count} workers, so "
                "its random augmentation differs"
            )
        late = self._generators.missing(state["generators"])
        if late or any(UNREACHABLE in states for states in state["workers"] or ()):
            differs("a dataset makes its own random generator while loading, and that one starts anew")
        if self._birth is not None:
            self._revive_workers()

    def restore_generators(self, state: dict[str, Any]) -> None:
        self._generators.restore(state["generators"])

    def let_go(self) -> None:
        """The loop has no more use for the loader, though the script may."""
        if isinstance(self.loader, data.DataLoader):
            iterators.let_go(self.loader)

    def _skips_samples(self) -> bool:
        """If not, it is replayed, and so its workers go back to the start of the pass."""
        return False

    def _follow_attributes(self) -> LoaderAttributes:
        if not isinstance(self.loader, data.DataLoader):
            return LoaderAttributes(self.loader)
        if isinstance(self.loader.dataset, data.IterableDataset):
            return LoaderAttributes(self.loader.dataset)
        return LoaderAttributes(iterators.index_sampler(self.loader), opaque=self.loader.dataset)

    def _is_one_shot(self) -> bool:
        """A generator object does not start again with each epoch, so all its epochs are one pass."""
        return isinstance(self.loader, Iterator) and not hasattr(self.loader, "__dict__")

    def _new_tape(self) -> DrawLog:
        return DrawLog()

    def _open(self, current: Pass) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.loader)
        return iterator

    def _fetch(self, iterator: Iterator[Any], current: Pass) -> Any:
        if current.tape.cursor:
            return current.tape.draw(iterator, self._taped)
        with shielding_workers():  # An `__iter__` that is a generator starts its workers only now.
            return self._first_draw(iterator, current)

    def _first_draw(self, iterator: Iterator[Any], current: Pass) -> Any:
        item = current.tape.draw(iterator, self._taped)
        digest = _digest(item)
        if current.first_digest not in (None, digest):
            self._observer.differs("a loader did not repeat its order, so this epoch may repeat or miss samples")
        current.first_digest = digest
        return item

    def _batches(self, iterator: Iterator[Any], current: Pass) -> Iterator[Any]:
        while not current.exhausted:
            try:
                batch = self._fetch(iterator, current)
            except StopIteration:
                current.exhausted = True
            else:
                current.consumed += 1
                yield batch

    def _catch_up(self, iterator: Iterator[Any], current: Pass) -> None:
        try:
            for _ in self._observer.counted(range(current.consumed)):
                if self._observer.should_stop():
                    return
                self._fetch(iterator, current)
        except StopIteration:
            self._observer.differs("a loader has fewer batches than before")
        if current.exhausted:
            with suppress(StopIteration):
                self._fetch(iterator, current)
        current.tape.cut()

    def _revive_workers(self) -> None:
        """Start persistent workers now, so that the next pass reuses them, as it would have."""
        self._observer.differs("the persistent workers of a custom loader start their random augmentation anew")
        with self._generators.preserved(), shielding_workers():
            self._generators.restore(self._birth or {})
            next(iter(self.loader), None)


class PlainLoader(ReplayedLoader):
    """torch's own DataLoader, whose persistent workers can be given their generators back."""

    def _new_tape(self) -> DrawLog:
        return DrawLog(watch_every_draw=not self._workers.count)

    def _revive_workers(self) -> None:
        """The next pass does it."""

    def _open(self, current: Pass) -> Iterator[Any]:
        return self._start(current, next)

    def _start(self, current: Pass, draw: iterators.Draw) -> Iterator[Any]:
        # Workers that the script started itself, by looking at a batch, keep no log.
        replaced = iterators.has_workers_running(self.loader) and not self._workers.are_logging
        if replaced:
            iterators.end_workers(self.loader)
        if not iterators.has_workers_running(self.loader):
            self._workers.forget()
        reborn = (
            self._workers.persistent and not self._workers.are_logging and (replaced or self._birth != current.start)
        )
        if reborn:
            self._generators.restore(self._birth or {})

        def started() -> None:
            if reborn:
                self._attributes.restore(current.attributes)
                self._generators.restore(current.start)

        first_worker = self._workers.skipped % (self._workers.count or 1)
        with self._workers.logging():
            return iterators.start(self.loader, draw, first_worker=first_worker, started=started)


class IndexedLoader(PlainLoader):
    """torch's DataLoader over a map-style dataset. Only its sampler is replayed, so no skipped sample is loaded."""

    def _skips_samples(self) -> bool:
        return True

    def _new_tape(self) -> DrawLog:
        sampler = iterators.index_sampler(self.loader)
        if type(sampler) is data.BatchSampler:
            sampler = sampler.sampler
        draws_once = type(sampler) in _SAMPLERS_THAT_DRAW_ONCE and getattr(sampler, "generator", None) is None
        return DrawLog(watch_every_draw=not draws_once)

    def _open(self, current: Pass) -> Iterator[Any]:
        skipped = self._workers.skipped = current.consumed
        if skipped and not getattr(self.loader, "in_order", True):
            self._observer.differs("a loader has in_order=False, so a few batches may be repeated or missed")

        def skip(indices: Iterator[Any]) -> None:
            with suppress(StopIteration):
                self._first_draw(indices, current)
            current.tape.skip(indices, self._taped, skipped)

        def draw(indices: Iterator[Any]) -> Any:
            if not current.tape.cursor:
                if not skipped:
                    return self._first_draw(indices, current)
                skip(indices)
            return current.tape.draw(indices, self._taped)

        iterator = self._start(current, draw)
        if skipped and not self._workers.count:
            # Workers are given indices at once. Without them this would wait until the generators have moved on.
            skip(iterators.sampler_iterator(iterator))
        return iterator

    def _fetch(self, iterator: Iterator[Any], current: Pass) -> Any:
        return next(iterator)

    def _catch_up(self, iterator: Iterator[Any], current: Pass) -> None:
        current.tape.cut()


class StatefulLoader(ReplayedLoader):
    """A loader that saves its own position, such as torchdata's. What it leaves out is its workers' generators."""

    _own_state: Any = None

    def state(self, *, in_use: bool) -> dict[str, Any]:
        own = self.loader.state_dict() if in_use else None
        return {**super().state(in_use=in_use), "own": own}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._own_state = state["own"]
        if self._own_state is not None and state["worker_count"] != self._workers.count:
            self._observer.differs("a stateful loader cannot change its worker count mid-epoch, so it starts again")
            self._own_state = self._interrupted = None
        if self._workers.count and not self._skips_samples():
            self._observer.differs("the workers of a stateful stream keep only the random state that it saves itself")

    def _skips_samples(self) -> bool:
        return isinstance(self.loader, data.DataLoader) and not isinstance(self.loader.dataset, data.IterableDataset)

    def _follow_attributes(self) -> LoaderAttributes:
        return LoaderAttributes(None)

    def _revive_workers(self) -> None:
        """Its own state stands for how they were started."""

    def _open(self, current: Pass) -> Iterator[Any]:
        if self._own_state is not None:
            self.loader.load_state_dict(self._own_state)
            self._own_state, self._workers.skipped = None, current.consumed
        with self._workers.logging() if self._skips_samples() else nullcontext():
            return super()._open(current)

    def _fetch(self, iterator: Iterator[Any], current: Pass) -> Any:
        return next(iterator)

    def _catch_up(self, iterator: Iterator[Any], current: Pass) -> None:
        """It has done that itself."""


def _digest(item: object) -> int:
    """Of the numbers and text in a batch. Other objects may hold addresses, which differ between processes."""
    digest = 0
    for leaf in tree_leaves(item):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            digest = zlib.crc32(repr(leaf.flatten()[:256].tolist()).encode(), digest)
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            digest = zlib.crc32(leaf.flat[:256].tobytes(), digest)
        elif isinstance(leaf, int | float | str | bytes | np.generic):
            digest = zlib.crc32(repr(leaf).encode(), digest)
    return digest
