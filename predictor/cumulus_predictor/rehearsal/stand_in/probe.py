"""Follows a script from phase to phase, stops it once its memory has settled, and reports what the allocator did."""

import atexit
import ctypes
import json
import os
import pickle
import sys
import threading
import time
from functools import wraps
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .history import Milestone, condense
from .places import Place, innermost, stack
from .sightings import seen

_FEWEST_STEPS = 4
_QUIET_STEPS = 2
_QUIET_STEPS_IF_UNEVEN = 20
_MOST_STEPS = 100
_QUIET_ALLOCATIONS = 200_000
_NOTABLE_GROWTH = 1.002
_MOST_EVENTS = 600_000
_LOOK_SECONDS = 0.2
_WATCHDOG_SECONDS = 0.25


def install() -> None:
    probe = _Probe()
    torch.cuda._lazy_call(probe.start)
    probe.follow_phases()


def _counters(device: int) -> tuple[int, int, int]:
    """The number of allocations so far, and the peaks of allocated and of reserved bytes."""
    stats = torch._C._cuda_memoryStats(device)
    peaks = (stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
    return stats["allocation"]["all"]["allocated"], *peaks


def _from_library(kind: Any, name: str) -> int:
    return int(kind.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}").value)


def _others_bytes(device: int) -> int:
    ask = ctypes.CDLL("libcuda.so.1").stand_in_others_bytes
    ask.restype = ctypes.c_size_t
    return int(ask(device))


def _let_nccl_catch_up() -> None:
    """A real first step is slow enough for NCCL's watchdog to let go of the buckets that DDP then replaces."""
    if _from_library(ctypes.c_int, "groups"):
        torch.cuda.synchronize()
        time.sleep(_WATCHDOG_SECONDS)


class _Probe:
    def __init__(self) -> None:
        self._folder = Path(os.environ["STAND_IN_FOLDER"])
        self._wanted_steps = int(os.environ.get("STAND_IN_STEPS", 0))
        self._pid = 0
        self._lock = threading.RLock()
        self._marks: dict[int, list[Milestone]] = {}
        self._peaks: dict[int, tuple[int, int]] = {}
        self._phase = self._peak_phase = "load"
        self._grew_at_allocation = self._grew_at_step = self._allocations = self._last_notable_bytes = 0
        self._step_counts = WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._steps = 0
        self._gradients: set[int] = set()
        self._shapes: list[set[tuple[int, ...]]] = []
        self._levels: list[int] = []
        """The live bytes after each step."""
        self._backward_passes = 0
        self._means_to_train = False

    def start(self) -> None:
        self._pid = os.getpid()
        (self._folder / "in-use").touch()
        torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", max_entries=_MOST_EVENTS)
        threading.Thread(target=self._watch, name="rehearsal", daemon=True).start()
        atexit.register(self._report, "end")
        leave = os._exit

        def report_and_leave(status: int) -> NoReturn:  # The children of multiprocessing end this way.
            self._report("end")
            leave(status)

        os._exit = report_and_leave

    def follow_phases(self) -> None:
        backward, create = torch.autograd.backward, torch.optim.Optimizer.__init__
        reset = torch._C._cuda_resetPeakMemoryStats

        @wraps(backward)
        def marked_backward(*args: Any, **kwargs: Any) -> None:
            if (outer := self._phase) == "backward":  # Checkpointing starts a pass within a pass.
                return backward(*args, **kwargs)
            self._backward_passes += 1
            self._means_to_train = True
            self._look("backward")
            try:
                return backward(*args, **kwargs)
            finally:
                if self._backward_passes == 1:
                    _let_nccl_catch_up()
                self._look("optimizer" if outer == "optimizer" else "forward")

        @wraps(create)
        def noticed_create(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._means_to_train = True
            self._step_counts.setdefault(optimizer, 0)
            create(optimizer, *args, **kwargs)

        def look_then_reset(device: int) -> None:
            self._look()
            reset(device)

        torch.autograd.backward = marked_backward
        torch.optim.Optimizer.__init__ = noticed_create  # type: ignore[assignment, method-assign]
        torch._C._cuda_resetPeakMemoryStats = look_then_reset
        seen.on_layer = self._before_layer
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    @property
    def _idle_optimizers(self) -> int:
        """A GAN may step its critic several times before its generator."""
        return sum(count < 2 for count in self._step_counts.values())

    @property
    def _batches_vary(self) -> bool:
        """The first step's copies include the model's."""
        return any(shapes != self._shapes[1] for shapes in self._shapes[2:])

    def _before_layer(self) -> None:
        if self._phase == "load":
            self._look("forward")

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning runs the forward and backward passes inside the step, as its closure."""
        if torch.compiler.is_compiling():
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._begin_step(optimizer)

        def then_step() -> Any:
            self._look("forward")
            loss = closure()
            self._begin_step(optimizer)
            return loss

        return (args, {**kwargs, "closure": then_step}) if "closure" in kwargs else ((args[0], then_step), kwargs)

    def _begin_step(self, optimizer: Any) -> None:
        gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
        self._gradients.update(_addresses(gradients))
        self._look("optimizer")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling() or self._pid != os.getpid():
            return
        # Optimizers that step during the backward pass leave the phase as it is.
        self._look("backward" if torch._C._current_graph_task_id() >= 0 else "forward", ends_step=True)
        steps = self._step_counts[optimizer] = self._step_counts.get(optimizer, 0) + 1
        if steps <= self._steps:
            return
        self._steps = steps
        if steps == 1:
            _let_nccl_catch_up()
        self._levels.append(
            torch._C._cuda_memoryStats(torch.cuda.current_device())["requested_bytes"]["all"]["current"]
        )
        self._shapes.append(seen.batch_shapes)
        seen.batch_shapes = set()
        quiet = _QUIET_STEPS_IF_UNEVEN if self._batches_vary or self._idle_optimizers else _QUIET_STEPS
        if self._wanted_steps:
            if steps >= self._wanted_steps:
                self._stop("steps")
        elif steps >= _FEWEST_STEPS and steps - self._grew_at_step >= quiet:
            self._stop("settled")
        elif steps >= _MOST_STEPS:
            self._stop("growing")

    def _look(self, phase: str | None = None, *, ends_step: bool = False, place: Place | None = None) -> None:
        """Read the counters, and begin another phase if one is given."""
        if self._pid != os.getpid():
            return
        place = place or innermost(stack(), "user")
        with self._lock:
            self._allocations = 0
            for device in range(torch._C._cuda_getDeviceCount()):
                count, *peaks = _counters(device)
                self._allocations += count
                earlier = self._peaks.get(device, (0, 0))
                if peaks[0] > max((allocated for allocated, _ in self._peaks.values()), default=0):
                    self._peak_phase = self._phase
                self._peaks[device] = max(earlier[0], peaks[0]), max(earlier[1], peaks[1])
                self._marks.setdefault(device, []).append(Milestone(count, phase or self._phase, ends_step, place))
            self._phase = phase or self._phase
            if (size := sum(map(sum, self._peaks.values()))) > _NOTABLE_GROWTH * self._last_notable_bytes:
                self._last_notable_bytes = size
                self._grew_at_allocation, self._grew_at_step = self._allocations, self._steps + 1

    def _watch(self) -> None:
        """For scripts without steps. It also notes where the main thread is, for what other threads allocate."""
        while not (self._folder / "time-is-up").exists():
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            self._look(place=innermost(stack(frame), "user"))
            del frame
            quiet = self._allocations - self._grew_at_allocation
            if not (self._means_to_train or self._wanted_steps) and quiet > _QUIET_ALLOCATIONS:
                self._stop("settled")
            time.sleep(_LOOK_SECONDS)
        self._stop("time")

    def _stop(self, reason: str) -> None:
        """The runner ends the command when it finds the report."""
        if self._report(reason):
            threading.Event().wait()

    def _report(self, ending: str) -> bool:
        if self._pid != os.getpid():
            return False
        with self._lock:
            self._look()
            device, (allocated, reserved) = max(self._peaks.items(), key=lambda item: item[1][1])
            if not allocated:
                return False
            self._pid, count = 0, _counters(device)[0]
            snapshot = torch.cuda.memory._snapshot()
        states = (
            state.values()
            for optimizer in list(self._step_counts)
            for state in vars(optimizer).get("state", {}).values()
        )
        rises = [later - earlier for earlier, later in pairwise(self._levels[-_QUIET_STEPS_IF_UNEVEN:])]
        report = {
            "ending": ending,
            "steps": self._steps,
            "backward_passes": self._backward_passes,
            "means_to_train": self._means_to_train,
            "allocated_bytes": allocated,
            "reserved_bytes": reserved,
            "paged_bytes": _from_library(ctypes.c_size_t, "peak_managed_bytes"),
            "others_bytes": _others_bytes(device),
            "idle_optimizers": self._idle_optimizers,
            "overflowed": bool(_from_library(ctypes.c_int, "overflowed")),
            "uses_nccl": bool(_from_library(ctypes.c_int, "groups")),
            "peak_phase": self._peak_phase,
            "batches_vary": self._batches_vary,
            "kept_per_step_bytes": max(0, min(rises)) if len(rises) >= _FEWEST_STEPS - 1 else 0,
            "guesses": list(seen.guesses),
            "convolution_bytes": seen.convolution_bytes,
            "has_recurrent_layers": seen.has_recurrent_layers,
            "replaced_allocator": "STAND_IN_REPLACED_ALLOCATOR" in os.environ,
            "torch_version": str(torch.__version__),
            "history": condense(
                snapshot,
                device,
                count,
                self._marks[device],
                gradients=self._gradients,
                optimizer_state=_addresses(value for values in states for value in values),
            ),
        }
        path = self._folder / f"{os.getpid()}-{time.time_ns()}"
        if "STAND_IN_SNAPSHOT" in os.environ:
            path.with_suffix(".snapshot").write_bytes(pickle.dumps(snapshot))
        path.write_text(json.dumps(report))
        path.replace(path.with_suffix(".ended" if ending == "end" else ".stopped"))
        return True


def _addresses(values: Any) -> set[int]:
    tensors = (getattr(value, "_local_tensor", value) for value in values)
    return {item.untyped_storage().data_ptr() for item in tensors if type(item) is torch.Tensor and not item.is_sparse}
