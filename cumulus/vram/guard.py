"""Caps and profiles the GPU memory of any PyTorch script that runs as a job, without a change to the script."""

import atexit
import sys
from types import TracebackType

import torch

from cumulus.runs.attempt import Attempt
from cumulus.vram.cap import Cap
from cumulus.vram.meter import is_out_of_memory, meter_for


def guard_process() -> None:
    """Takes effect when the script first uses CUDA, so that a process which never does gets no context."""
    if (attempt := Attempt.from_environment()) is not None:
        torch.cuda._lazy_call(lambda: _begin(attempt))


def _begin(attempt: Attempt) -> None:
    if attempt.vram_limit_bytes:
        Cap(attempt.vram_limit_bytes, attempt.promised_reserved_bytes).start()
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
