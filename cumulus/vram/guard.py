"""Caps and profiles the GPU memory of any PyTorch script that runs as a job, without a change to the script."""

import atexit
import os
import sys
from types import TracebackType

import torch

from cumulus.attempt import Attempt
from cumulus.units import MIB
from cumulus.vram.meter import is_out_of_memory, meter_for

CONTEXT_BYTES = 512 * MIB
"""What is left of a share for the CUDA context, which PyTorch's cap does not count."""


def guard_process() -> None:
    """Takes effect when the script first uses CUDA, so that a process which never does gets no context."""
    if (attempt := Attempt.from_environment()) is not None:
        torch.cuda._lazy_call(lambda: _begin(attempt))


def allocator_fraction(share_bytes: int, total_bytes: int) -> float:
    return min(1.0, max(share_bytes - CONTEXT_BYTES, share_bytes / 2) / total_bytes)


def _begin(attempt: Attempt) -> None:
    if attempt.vram_limit_bytes:
        # Setting a device's cap may create a context on it, so a rank keeps to its own.
        devices = range(torch.cuda.device_count())
        for device in [int(os.environ["LOCAL_RANK"]) % len(devices)] if "LOCAL_RANK" in os.environ else devices:
            total_bytes = torch.cuda.get_device_properties(device).total_memory
            with torch.cuda.device(device):
                torch.cuda.set_per_process_memory_fraction(allocator_fraction(attempt.vram_limit_bytes, total_bytes))
    meter, report, errors = meter_for(attempt), sys.excepthook, []

    def note_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        errors.append(is_out_of_memory(error))
        report(kind, error, traceback)

    def finish() -> None:
        if any(errors):
            meter.record(oom=True)
        meter.record(complete=not errors and attempt.outcome() != "preempted")

    sys.excepthook = note_error
    atexit.register(finish)
