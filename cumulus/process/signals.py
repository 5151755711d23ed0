"""The signals that stop a run, and the flags that they raise."""

import os
import select
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
STOP_SIGNALS = (*SIGNALS, signal.SIGINT)
_ECHO_SECONDS = 1.0


class PreemptionFlag:
    """Notes that a signal came, and does nothing else.

    Python runs a handler only when the main thread is between two bytecodes, which a long kernel or a collective can
    put off for minutes. So the signal is also read from the interpreter's wake-up pipe, which any thread can wait on.
    """

    def __init__(self, signals: Iterable[signal.Signals] = SIGNALS) -> None:
        self.received: int | None = None
        self._signals = tuple(signals)
        self._previous: dict[signal.Signals, Any] = {}
        self._pipe: tuple[int, int] | None = None

    def install(self) -> bool:
        """Take the signals over, or take them back. Only the main thread can: elsewhere this returns False."""
        if threading.current_thread() is not threading.main_thread():
            return False
        for number in self._signals:
            self._previous.setdefault(number, signal.signal(number, self._handle))
        if self._pipe is None:
            self._pipe = os.pipe()
            for descriptor in self._pipe:
                os.set_blocking(descriptor, False)
            if (taken := signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)  # An event loop depends on it.
            _installed.append(self)
        return True

    def uninstall(self) -> None:
        if self._pipe is None:
            return
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if (current := signal.set_wakeup_fd(-1)) != self._pipe[1]:
            signal.set_wakeup_fd(current)
        for descriptor in self._pipe:
            os.close(descriptor)
        self._previous, self._pipe = {}, None
        _installed.remove(self)

    def is_set(self) -> bool:
        return self.received is not None

    def wait(self, seconds: float) -> bool:
        """Sleep until a signal comes, `wake` is called or the time is up. Returns whether the flag is set."""
        if not self.is_set() and select.select(self._pipe[:1] if self._pipe else [], [], [], seconds)[0]:
            assert self._pipe is not None
            with suppress(BlockingIOError):
                for number in os.read(self._pipe[0], 1024):
                    if number in self._signals:
                        self.received = number
        return self.is_set()

    def wake(self) -> None:
        if self._pipe is not None:
            with suppress(BlockingIOError):
                os.write(self._pipe[1], b"\0")

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.received = number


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


_installed: list[PreemptionFlag] = []


def _uninstall_in_child() -> None:
    # A pool ends its workers with SIGTERM. With our handler they would live on, and flag their parent through the pipe.
    for flag in reversed(_installed.copy()):
        flag.uninstall()


os.register_at_fork(after_in_child=_uninstall_in_child)
