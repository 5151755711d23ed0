"""Keeping a checkpoint's weights through the start hooks, which Lightning runs only after it has loaded them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cumulus.storage.snapshot import snapshot
from cumulus.training.saving.files import KEY
from lightning_cumulus.adapter import Internals


class Weights:
    """A hook may initialise them again, or add layers that the checkpoint already has."""

    def __init__(self, internals: Internals, checkpoint: dict[str, Any]) -> None:
        self._module, self._skipped = internals.trainer.lightning_module, checkpoint[KEY]["left_out"]
        self._load_again: Callable[[], None] | None = None
        self._awaited: set[str] = set()
        self._held: dict[str, Any] | None = None
        internals.watch_weights(load=self._load, loaded=self.hold)

    def hold(self) -> None:
        """Copy them from the module, since a callback may have put others than the state dict's there."""
        if self._held is None:
            current = self._module.state_dict()
            self._held = snapshot({name: value for name, value in current.items() if name not in self._skipped})

    @property
    def lacks_layers(self) -> bool:
        return bool(self._awaited - self._module.state_dict().keys())

    def put_back(self) -> None:
        """The hooks have run."""
        if self._load_again is not None:
            self._load_again()
        current, held = self._module.state_dict(), self._held or {}
        fitting = {name: value for name, value in held.items() if _fits(value, current.get(name))}
        self._module.load_state_dict(fitting, strict=False)
        self._load_again, self._held = None, {}

    def _load(self, original: Callable[..., None], checkpoint: dict[str, Any], strict: bool = True) -> None:
        try:
            original(checkpoint, strict=strict)
        except RuntimeError:  # What fits has been loaded. If the hooks do not add the rest, this is raised again.
            self._load_again = partial(original, checkpoint, strict=strict)
            self._awaited = set(checkpoint["state_dict"])


def _fits(value: object, place: object) -> bool:
    return getattr(value, "shape", None) == getattr(place, "shape", None)
