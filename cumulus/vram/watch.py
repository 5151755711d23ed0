"""Tells the memory meter which phase of training set the peak, and what was being trained."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from cumulus.runs.attempt import Attempt
from cumulus.vram.description import Batches
from cumulus.vram.meter import meter_for

logger = logging.getLogger("cumulus")


class MemoryWatch:
    """Reads the allocator's counters on the host. It never waits for the GPU, and never resets a peak."""

    def __init__(
        self, attempt: Attempt, rank: int, device: torch.device, workload: Callable[[Batches], dict[str, Any] | None]
    ) -> None:
        self._workload, self._device = workload, device
        self._meter = meter_for(attempt)
        self._meter.observe(rank=rank)
        self._batches = Batches()
        self._phase = "load"
        self._peak = self._peak_before = self._peaks()["allocated_bytes"]
        self._largest_batch = 0
        self._described = False

    def enter(self, phase: str) -> None:
        peaks = self._peaks()
        if peaks["allocated_bytes"] > self._peak:
            self._peak = peaks["allocated_bytes"]
            self._meter.observe(peak_phase=self._phase)
        self._meter.observe_peaks(peaks)
        self._phase = phase

    def batch_starts(self, batch: Any) -> None:
        self.enter("forward")
        # A tokenizer's output is a mapping that torch does not look into.
        batch = dict(batch) if hasattr(batch, "keys") and hasattr(batch, "items") else batch
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
        largest = max(tensors, key=torch.Tensor.numel, default=None)
        if largest is None:
            return
        self._batches.add(batch, tensors, is_largest=largest.numel() > self._largest_batch)
        if largest.numel() > self._largest_batch:
            self._largest_batch = largest.numel()
            self._meter.observe(largest_batch_shape=list(largest.shape))
        if not self._described and self._peak > self._peak_before:
            self._describe()  # Now, since a process that is killed cannot at its end.

    def close(self, *, complete: bool, oom: bool) -> None:
        self.enter("load")
        # The peak is the process's. If something before this loop set it, it says nothing about this workload.
        if self._peak > self._peak_before or oom:
            self._describe()
        self._meter.conclude(complete=complete, oom=oom)

    def _describe(self) -> None:
        self._described = True
        try:
            self._meter.observe(workload=self._workload(self._batches))
        except Exception as error:  # Whatever an unusual model does to the inference, it must not end the training.
            logger.warning("The memory profile has no workload, since the model could not be described: %r", error)

    def _peaks(self) -> dict[str, int]:
        try:
            # `max_memory_allocated` flattens and sorts all of the statistics first, at several times the cost.
            statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        except RuntimeError:  # A plugged-in allocator, such as RMM's, keeps none.
            statistics = {}
        return {
            name: statistics[name]["all"]["peak"] if statistics else 0 for name in ("allocated_bytes", "reserved_bytes")
        }
