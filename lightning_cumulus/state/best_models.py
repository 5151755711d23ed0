"""`ModelCheckpoint` forgets its best models when its folder moves, as a logger's new version or Hydra makes it do."""

from typing import Any

from cumulus.storage.locations import Location
from cumulus.training.agreement import Ranks
from lightning_cumulus.adapter import Internals


class BestModels:
    """Make it before the callbacks' `setup`, which gives a folder to those that the script gave none."""

    def __init__(self, internals: Internals, ranks: Ranks) -> None:
        self._callbacks, self._ranks = internals.model_checkpoints(), ranks
        self._unplaced = [callback for callback in self._callbacks if callback.dirpath is None]

    def keep(self, checkpoint: dict[str, Any]) -> list[str]:
        """Have them take up their state in `checkpoint`. Returns what will differ all the same."""
        differences = []
        for callback in self._callbacks:
            state = checkpoint["callbacks"].get(callback.state_key, {})
            if (folder := state.get("dirpath")) in (None, callback.dirpath):
                continue
            if not self._exists(folder):
                if state.get("best_model_path"):
                    differences.append(f"{folder} is gone, and ModelCheckpoint's best models with it")
            elif any(callback is unplaced for unplaced in self._unplaced):
                callback.dirpath = folder
            else:  # The files that it has stay where they are, and new ones go where the script says.
                state["dirpath"] = callback.dirpath
        return differences

    def _exists(self, folder: str) -> bool:
        return self._ranks.from_first(lambda: bool(Location.parse("ModelCheckpoint's folder", folder).names()))
