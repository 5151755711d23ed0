"""File locks that tell whether a process is still alive."""

import fcntl
import os
import threading
import time
from pathlib import Path

_RETRY_SECONDS = 0.01

# The kernel grants a POSIX lock to a whole process, and drops it when that process closes any descriptor of the file.
# So a file that this process has locked must not be opened again, not even to look.
_held: set[Path] = set()
_guard = threading.RLock()


def _forget_parent() -> None:
    global _guard
    _held.clear()
    _guard = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)


class ProcessLock:
    """A lock that ends with the process that took it.

    Unlike `flock`, it does not pass to forked children, so loader workers cannot keep a killed trainer's lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.parent.resolve() / path.name
        self._descriptor: int | None = None

    def acquire(self, timeout: float = 0.0, *, shared: bool = False) -> bool:
        deadline = time.monotonic() + timeout
        self.path.parent.mkdir(parents=True, exist_ok=True)
        while not self._try(shared):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_SECONDS)
        return True

    def release(self) -> None:
        with _guard:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None
                _held.discard(self.path)

    def is_held(self) -> bool:
        """Whether any process holds it exclusively. Asking takes it for an instant, so acquire with a timeout."""
        with _guard:
            if not self.path.exists():
                return False
            if not self._try(shared=True):
                return True
            self.release()
            return False

    def __enter__(self) -> "ProcessLock":
        self.acquire(float("inf"))
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _try(self, shared: bool) -> bool:
        with _guard:
            if self.path in _held:
                return False
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.lockf(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                os.close(descriptor)
                return False
            self._descriptor = descriptor
            _held.add(self.path)
            return True
