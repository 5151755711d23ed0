"""Loader workers: keeping them alive through a signal, and knowing the state of their generators."""

import atexit
import marshal
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from cumulus.process.signals import STOP_SIGNALS, held_back
from cumulus.training.data.randomness import Generators, States, find_generators

_SLOT_BYTES = 64 * 1024
_MOST_OWN_GENERATORS = 10
UNREACHABLE = "unreachable"
"""Present in a worker's states if it has generators that a new worker could not be given."""


@contextmanager
def shielding_workers() -> Iterator[None]:
    """Processes started in this block outlive a signal to the whole group, since they inherit the blocked signals."""
    earlier = set(multiprocessing.active_children())
    with held_back():
        yield
    for worker in set(multiprocessing.active_children()) - earlier:
        # torch and the interpreter's exit end a stuck worker with SIGTERM, and would now wait for it for ever.
        handle = vars(worker)["_popen"]
        handle.terminate = handle.kill
        _let_workers_end_quietly()


@cache
def _let_workers_end_quietly() -> None:
    """torch would report those that the interpreter's exit kills."""
    atexit.register(signal.signal, signal.SIGCHLD, signal.SIG_DFL)


class _WorkerLog:
    """Each worker writes its generators' states to shared memory after every batch that it makes.

    Workers run ahead of training, so the last few states are kept. Batches travel unchanged, and the training process
    does no work for this until it saves.
    """

    def __init__(self, loader: DataLoader[Any], initial: list[States] | None = None) -> None:
        self._collate, self._initialise = loader.collate_fn, loader.worker_init_fn
        self._initial = initial or [{} for _ in range(loader.num_workers)]
        self._depth = (loader.prefetch_factor or 0) + 2
        self._counts = torch.zeros(loader.num_workers, dtype=torch.int64).share_memory_()
        self._slots = torch.zeros(loader.num_workers, self._depth, _SLOT_BYTES, dtype=torch.uint8).share_memory_()
        self._after_batch: Callable[[], None] | None = None

    @contextmanager
    def attached(self, loader: DataLoader[Any]) -> Iterator[None]:
        """Workers that `loader` starts in this block write to this log."""
        loader.collate_fn, loader.worker_init_fn = self.collate, self.start_worker
        try:
            yield
        finally:
            loader.collate_fn, loader.worker_init_fn = self._collate, self._initialise

    def counts(self, at_least: list[int], seconds: float) -> list[int]:
        """How many batches each worker has made, after waiting up to `seconds` for those that it still owes."""
        deadline = time.monotonic() + seconds
        while (self._counts < torch.tensor(at_least)).any() and time.monotonic() < deadline:
            time.sleep(0.001)
        return list(self._counts.tolist())

    def states(self, counts: list[int]) -> list[States]:
        """Each worker's states when it had made that many batches."""
        states = []
        for worker, wanted in enumerate(counts):
            count = min(wanted, int(self._counts[worker]))
            slot = self._slots[worker, count % self._depth].numpy()
            states.append(marshal.loads(slot.data) if count else self._initial[worker])
        return states

    def start_worker(self, worker: int) -> None:
        # A fork server that was already running does not hand our blocked signals on.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if self._initialise is not None:
            self._initialise(worker)
        own = self._own_generators()
        generators = Generators(dict(list(own.items())[:_MOST_OWN_GENERATORS]))
        generators.restore(self._initial[worker])
        counts, slots = self._counts.numpy(), self._slots[worker].numpy()
        marks: States = {}

        def after_batch() -> None:
            if not counts[worker] and self._own_generators().keys() - generators.own.keys():
                marks[UNREACHABLE] = b""
            data = marshal.dumps({**generators.capture(), **marks})
            slots[(counts[worker] + 1) % self._depth].data[: len(data)] = data
            counts[worker] += 1

        self._after_batch = after_batch

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._after_batch is not None:
            self._after_batch()
        return batch

    def _own_generators(self) -> dict[str, Any]:
        info = get_worker_info()
        return find_generators(dataset=info and info.dataset, collate_fn=self._collate)


class Workers:
    """Relates the workers' log to positions in an epoch. Batches go to workers in turn."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.count: int = loader.num_workers if isinstance(loader, DataLoader) else 0
        self.persistent = bool(self.count and loader.persistent_workers)
        self.at_start: list[States] | None = None
        """Their generators when the current pass began, or was resumed. None for newly seeded workers."""
        self.skipped = 0
        """Batches of the current pass that an earlier attempt's workers made."""
        self._log: _WorkerLog | None = None
        self._made_before = [0] * self.count

    @property
    def are_logging(self) -> bool:
        return self._log is not None

    def logging(self) -> AbstractContextManager[None]:
        """The block in which a pass is begun."""
        if not self.count or (self.persistent and self.are_logging):
            return nullcontext()
        self._log, self._made_before = _WorkerLog(self._loader, self.at_start), [0] * self.count
        return self._log.attached(self._loader)

    def forget(self) -> None:
        """The workers have been ended."""
        self._log = None

    def states_at(self, position: int) -> list[States] | None:
        return self.at_start if self._log is None else self._log.states(self._made(position))

    def states_after_pass(self, consumed: int, exhausted: bool) -> list[States] | None:
        if not self.persistent:
            return None
        return self.at_start if self._log is None else self._log.states(self._final_counts(consumed, exhausted))

    def end_pass(self, consumed: int, exhausted: bool) -> None:
        self.at_start = None
        if self.persistent and self._log is not None:
            self._made_before = self._final_counts(consumed, exhausted)
            self.at_start = self._log.states(self._made_before)
        self.skipped = 0

    def _made(self, position: int) -> list[int]:
        return [
            before + len(range(worker, position, self.count)) - len(range(worker, self.skipped, self.count))
            for worker, before in enumerate(self._made_before)
        ]

    def _final_counts(self, consumed: int, exhausted: bool) -> list[int]:
        """Persistent workers finish the batches that they were asked for, even if nobody takes them."""
        assert self._log is not None
        asked = consumed + self.count * self._loader.prefetch_factor
        with suppress(TypeError, NotImplementedError):
            asked = min(asked, len(self._loader))
        if exhausted or asked <= consumed:
            return self._log.counts(self._made_before, 0)
        # A stream may end before it has made them all, and nothing says so.
        return self._log.counts(self._made(asked), 1 if isinstance(self._loader.dataset, IterableDataset) else 30)
