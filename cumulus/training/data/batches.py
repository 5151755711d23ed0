"""A script's loader, which may be Accelerate's or Fabric's, with a position that can be saved and taken up."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cumulus.process.ranks import global_rank
from cumulus.training.data.loaders import Observer, ReplayedLoader
from cumulus.training.data.randomness import SEEDS_EACH_PASS, Generators, States
from cumulus.training.data.streams import resumable_loader
from cumulus.training.state.packing import can_pack


@dataclass(frozen=True)
class _Shell:
    """The attributes of a framework's wrapper around torch's loader."""

    counter: str | None = None
    """It counts the passes, and seeds the shuffling."""
    inner: str | None = None
    """None if the wrapper has to be replayed whole."""
    reads_ahead: bool = False


# By name, since a script that has neither library must not import them.
_SHELLS = {
    "DataLoaderShard": _Shell("iteration", "base_dataloader", reads_ahead=True),
    "DataLoaderDispatcher": _Shell("iteration"),
    "_FabricDataLoader": _Shell("_num_iter_calls", "_dataloader"),
}


class Iterated:
    """A loader in every way, except that `iterate` makes its iterators."""

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._iterate = loader, iterate

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


class ResumableBatches:
    """It yields what the loader would, and draws the same random numbers."""

    def __init__(self, loader: Any, differs: Callable[[str], None]) -> None:
        self._loader, self._differs = loader, differs
        self._shell = shell = _SHELLS.get(type(loader).__name__, _Shell())
        if getattr(loader, "skip_batches", 0):
            self._shell = shell = _Shell(shell.counter)
        # Ranks that replay together may exchange batches, so none stops early for a signal.
        observer = Observer(differs, lambda: False, _announced)
        if shell.inner:
            self._passes = resumable_loader(getattr(loader, shell.inner), observer)
        else:
            self._passes = (ReplayedLoader if shell.counter else resumable_loader)(loader, observer)
        sampler = loader.get_sampler() if shell.counter and hasattr(loader, "get_sampler") else None
        self._seeded: Any = sampler if type(sampler).__name__ == SEEDS_EACH_PASS else None
        self.position = 0
        """How many batches of the current pass have been handed out."""
        self._ahead: list[Any] = []
        self._pass_number = 0
        self._interrupted: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        saved, self._interrupted = self._interrupted, None
        if saved is None:
            self.position, self._ahead, self._pass_number = 0, [], self._count()
        now = None if saved is None else Generators().capture()
        if self._shell.inner is None:
            return self._handed_out(self._open(saved, now))
        return self._handed_out(self._through_shell(self._shell.inner, saved, now))

    def state(self, *, in_use: bool) -> dict[str, Any]:
        """`in_use` says whether the current pass goes on."""
        if self._interrupted is not None:
            return self._interrupted
        return {
            "passes": self._passes.state(in_use=in_use),
            "position": self.position if in_use else 0,
            "ahead": list(self._ahead) if in_use and can_pack(self._ahead) else [],
            "lost_a_batch": in_use and not can_pack(self._ahead),
            "pass_number": self._pass_number if in_use else self._count(),
            "seed": getattr(self._seeded, "initial_seed", None),
        }

    def load(self, state: dict[str, Any]) -> None:
        """The global generators are the caller's to restore, before it takes the next iterator."""
        with Generators().preserved():
            self._passes.load(state["passes"])
            self._passes.restore_generators(state["passes"])
        self.position, self._ahead, self._pass_number = state["position"], state["ahead"], state["pass_number"]
        self._set_count(self._pass_number)
        if self._seeded is not None:  # A script that sets no seed gets another in each attempt.
            self._seeded.initial_seed = state["seed"]
        if state["lost_a_batch"]:
            self._differs("a batch that had been fetched ahead could not be saved, and is missed")
        self._interrupted = state if state["passes"]["pass"] else None

    def drop_pass(self) -> None:
        """The pass that was loaded is not to go on."""
        with Generators().preserved():
            position = self.position
            next(iter(self), None)
            self.position = position

    def close(self) -> None:
        self._passes.let_go()

    def _open(self, saved: dict[str, Any] | None, now: States | None) -> Iterator[Any]:
        iterator = iter(self._passes)
        if saved is not None and now is not None:
            self._passes.restore_generators(saved["passes"])
            Generators().restore(now)
        return self._noting_ahead(iterator) if self._shell.reads_ahead else iterator

    def _noting_ahead(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The batch that the wrapper holds back is saved, since what was drawn to make it cannot be drawn again."""
        for batch in itertools.chain(self._ahead, iterator):
            self._ahead = [batch]
            yield batch
        self._ahead = []

    def _through_shell(self, name: str, saved: dict[str, Any] | None, now: States | None) -> Iterator[Any]:
        """The wrapper sets its sampler's epoch and takes an iterator on its way to the first batch."""
        inner = getattr(self._loader, name)
        setattr(self._loader, name, Iterated(inner, lambda: self._open(saved, now)))
        try:
            iterator = iter(self._loader)
            first = list(itertools.islice(iterator, 1))
        finally:
            setattr(self._loader, name, inner)
        if first:
            yield first.pop()
            yield from iterator

    def _handed_out(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for batch in iterator:
            self.position += 1
            yield batch
        self._set_count(self._pass_number + 1)  # Accelerate does not count a pass that had no batch left.

    def _count(self) -> int:
        return int(getattr(self._loader, self._shell.counter)) if self._shell.counter else 0

    def _set_count(self, count: int) -> None:
        if self._shell.counter:
            setattr(self._loader, self._shell.counter, count)


def _announced(batches: range) -> Iterable[int]:
    if batches and global_rank() == 0:
        print(f"Replaying {len(batches):,} batches that were already seen.", flush=True)
    return batches
