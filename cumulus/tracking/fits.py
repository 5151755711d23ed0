"""The fits that this process has begun. What a script itself logs to MLflow goes with them."""

from collections.abc import Callable
from dataclasses import dataclass

from cumulus.tracking.naming import hydra_overrides, settings_in


@dataclass(eq=False)
class TrackedFit:
    key: str
    title: str
    settings: str
    is_running: bool = True

    @classmethod
    def named(cls, key: str, title: str) -> "TrackedFit":
        return cls(key, title, settings_in(hydra_overrides()))


class Fits:
    def __init__(self) -> None:
        self.latest: TrackedFit | None = None
        self.on_begin: Callable[[TrackedFit], TrackedFit] = lambda fit: fit
        """It may answer with another fit that this one is to continue."""
        self._known: dict[str, TrackedFit] = {}

    def begin(self, key: str, title: str) -> TrackedFit:
        if key not in self._known or not self._known[key].is_running:
            self._known[key] = self.on_begin(TrackedFit.named(key, title))
        self.latest = self._known[key]
        return self.latest


in_this_process = Fits()
