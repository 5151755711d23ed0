"""Running `on_train_start` and `on_train_epoch_start` again in the middle of an epoch.

They set up much that no checkpoint holds. What they do to the rest has been done before, and is undone.
"""

import inspect
from collections.abc import Callable
from typing import Any

from cumulus.storage.snapshot import snapshot
from cumulus.training.state.outline import is_library
from lightning_cumulus.adapter import Internals
from lightning_cumulus.state.module import random_state

_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")


class StartHooks:
    def __init__(self, internals: Internals, between: Callable[[], object]) -> None:
        """`between` is called after `on_train_start`, ahead of each epoch's hooks."""
        self._internals, self._trainer, self._between = internals, internals.trainer, between
        self._has_own = has_own_start_hooks(self._trainer)
        self._randomness = random_state(self._trainer)
        self.drew_from: dict[str, Any] = {}
        """The generators before each of the two, so that the script's hooks draw the same again."""
        internals.watch_starts(training=lambda: self._note("training"), epoch=self._epoch_starts)

    def run_again(self, checkpoint: dict[str, Any], drew_from: dict[str, Any]) -> None:
        """The weights are still to be put back, and the optimizers' state to be loaded from `checkpoint`."""
        if self._has_own:
            # An optimizer goes on with the very tensors that it was loaded from, if they are on its device.
            checkpoint["optimizer_states"] = snapshot(checkpoint["optimizer_states"])
        self._rewind(drew_from.get("training"))
        self._internals.start_training()
        self._rewind(drew_from.get("epoch"))
        self._epoch_starts()
        self._internals.start_epoch_again()
        self._internals.restore_callbacks_and_datamodule(checkpoint)

    def _epoch_starts(self) -> None:
        self._between()
        self._note("epoch")

    def _note(self, hook: str) -> None:
        if self._has_own:
            self.drew_from[hook] = self._randomness.capture()

    def _rewind(self, generators: dict[str, Any] | None) -> None:
        if generators is not None:
            self._randomness.restore(generators)


def has_own_start_hooks(trainer: Any) -> bool:
    owners = (trainer.lightning_module, *trainer.callbacks)
    hooks = (getattr(owner, name) for owner in owners for name in _HOOKS)
    return not all(inspect.isroutine(hook) and is_library(hook) for hook in hooks)
