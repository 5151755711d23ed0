"""Writing a checkpoint while training goes on."""

import threading
from collections.abc import Callable
from typing import Any

from cumulus.storage.snapshot import snapshot


class Background:
    """One write at a time, from one set of host buffers. So it never holds more than one copy, and none on a GPU."""

    def __init__(self) -> None:
        self._buffers: dict[str, Any] = {}
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def copy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Valid until the next copy."""
        self.wait()
        return dict(snapshot(checkpoint, "checkpoint", self._buffers))

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        self.then(write)

    def then(self, action: Callable[[], None]) -> None:
        """Do that after the current write, unless it fails."""
        earlier = self._thread

        def run() -> None:
            if earlier is not None:
                earlier.join()
            try:
                if self._error is None:
                    action()
            except Exception as error:
                self._error = error

        self._thread = threading.Thread(target=run, name="cumulus checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Raises what the last write raised."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def release(self) -> None:
        self._buffers.clear()
