"""Agreement between the ranks of a run."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from cumulus.errors import CumulusError

T = TypeVar("T")
_SECONDS_BETWEEN_VOTES = 0.5
_MOST_STEPS_BETWEEN_VOTES = 16
_STEPS_TO_EARN_A_SKIP = 8

# Freeing a group joins its threads without giving up the GIL, which one of them may need to let go of its last
# tensor. That hangs torch 2.5. So a closed group is freed only when the next is made, or at exit.
_closed_groups: list[Any] = []


def _gloo_group(timeout: timedelta | None) -> Any:
    _closed_groups.clear()
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:  # NCCL finds its own way between nodes, so a script may never have needed this.
        raise CumulusError(
            f"The ranks could not meet over gloo, which they use to agree on when to save ({error}). "
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0."
        ) from error


class Ranks:
    """Collectives on a gloo group of their own. They use host memory only, so they never wait for a GPU."""

    def __init__(self, size: int, timeout: timedelta | None) -> None:
        self.size, self.timeout = size, timeout
        self.rank = dist.get_rank() if size > 1 else 0
        self.group: Any = _gloo_group(timeout) if size > 1 else None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def largest(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def wait_for_all(self) -> None:
        self.largest(0)

    def gather(self, value: T) -> list[T]:
        """Everyone's value on the first rank, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def from_first(self, compute: Callable[[], T]) -> T:
        """The first rank computes it. If that fails, all ranks fail, and none is left waiting."""
        if self.size == 1:
            return compute()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = compute()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if outcome[1] is not None:
            raise outcome[1]
        return cast(T, outcome[0])

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
            _closed_groups.append(self.group)
            self.group = None


class Pace:
    """A vote is a collective, which a short step would feel. So once steps have proved short, not each has one."""

    def __init__(self) -> None:
        self.agreed_steps = 1
        self._steps = self._voted_step = 0
        self._voted_time = time.monotonic()

    def count_step(self) -> bool:
        """Whether a vote is due."""
        self._steps += 1
        return self._steps - self._voted_step >= self.agreed_steps

    def propose(self) -> int:
        """At a vote: how many steps this rank would let pass until the next."""
        now = time.monotonic()
        fitting = _SECONDS_BETWEEN_VOTES * (self._steps - self._voted_step) / max(now - self._voted_time, 1e-9)
        self._voted_step, self._voted_time = self._steps, now
        return int(min(fitting, self._steps // _STEPS_TO_EARN_A_SKIP, _MOST_STEPS_BETWEEN_VOTES))
