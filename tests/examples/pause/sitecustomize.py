"""Stands in for a long training run: a job's first attempt waits for its eviction once it has printed PAUSE_AFTER."""

import builtins
import os
import signal
import time
from contextlib import suppress

with suppress(ImportError):  # This file hides the one that would import it.
    import quick_start  # noqa: F401

_print = builtins.print


def _print_then_pause(*values, **options):
    _print(*values, **options)
    if os.environ["PAUSE_AFTER"] not in " ".join(map(str, values)):
        return
    received = []
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, lambda *details: received.append(handler(*details)))
    _print("paused", flush=True)
    # Lightning saves after the step, so it has to go on. CumulusJob's own thread ends the process.
    while not received or "PAUSE_FOR_GOOD" in os.environ:
        time.sleep(0.02)


if os.environ.get("CUMULUS_ATTEMPT") == "1":
    builtins.print = _print_then_pause
