"""torch's own DataLoader iterators, with a say in where they start. All use of their private names is here."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

Draw = Callable[[Iterator[Any]], Any]
"""Takes the next batch of indices from the sampler's iterator."""


class _InProcess(_SingleProcessDataLoaderIter):
    draw: Draw

    def _next_index(self) -> Any:
        return self.draw(self._sampler_iter)


class _WithWorkers(_MultiProcessingDataLoaderIter):
    draw: Draw

    def __init__(self, loader: DataLoader[Any], draw: Draw, first_worker: int, started: Callable[[], None]) -> None:
        self.draw, self._first_worker = draw, first_worker
        self._started: Callable[[], None] | None = started
        super().__init__(loader)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._started is not None:
            self._started()
            self._started = None
        super()._reset(loader, first_iter)

    def _next_index(self) -> Any:
        # Workers take batches in turn, and a resumed epoch must give each batch to the one that would have had it.
        for _ in range(self._first_worker):
            next(self._worker_queue_idx_cycle)
        self._first_worker = 0
        return self.draw(self._sampler_iter)


def is_plain(loader: object) -> bool:
    """Whether `loader` iterates just as torch's DataLoader does."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")
    )


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def has_workers_running(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and loader._iterator is not None


def end_workers(loader: DataLoader[Any]) -> None:
    if isinstance(loader._iterator, _MultiProcessingDataLoaderIter):
        loader._iterator._shutdown_workers()
    loader._iterator = None


def let_go(loader: DataLoader[Any]) -> None:
    """Persistent workers go on as torch's own would, and no longer keep alive whoever drew for them."""
    if isinstance(loader._iterator, _WithWorkers):
        loader._iterator.draw = next


def start(loader: DataLoader[Any], draw: Draw, *, first_worker: int, started: Callable[[], None]) -> Iterator[Any]:
    """What `iter(loader)` does. If that starts workers, `started` is called before they are given any work."""
    if not loader.num_workers:
        in_process = _InProcess(loader)
        in_process.draw = draw
        return in_process
    if has_workers_running(loader):
        assert isinstance(loader._iterator, _WithWorkers)
        loader._iterator.draw = draw
        return iter(loader)
    iterator = _WithWorkers(loader, draw, first_worker, started)
    if loader.persistent_workers:
        loader._iterator = iterator
    return iterator


def sampler_iterator(iterator: Any) -> Iterator[Any]:
    indices: Iterator[Any] = iterator._sampler_iter
    return indices
