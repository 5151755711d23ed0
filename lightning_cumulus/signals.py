"""The signals that stop a fit."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from cumulus.preemption import SIGNALS, PreemptionFlag

STOP_SIGNALS = (*SIGNALS, signal.SIGINT)
_ECHO_SECONDS = 1.0


class StopFlag(PreemptionFlag):
    """Also notes Ctrl-C. A second Ctrl-C does not wait for the checkpoint."""

    _interrupted_at: float | None = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            # A launcher passes on the Ctrl-C that the terminal has already sent to the whole group.
            if time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
                raise KeyboardInterrupt
        super()._handle(number, frame)


@contextmanager
def held_back() -> Iterator[None]:
    """Stop signals wait until the block ends. Processes started in it inherit that, until they call `let_through`."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def let_through() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_all() -> None:
    """For a process on its way out, whose exit status a repeated signal would replace."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
