"""`DeepSpeedStrategy`. Only its engine knows how ZeRO has cut things up, so the engine says what its files hold."""

import tempfile
from pathlib import Path, PurePath
from typing import Any

from cumulus.errors import CumulusError
from cumulus.process.patches import patched
from cumulus.storage import snapshot
from cumulus.training.agreement import Ranks
from cumulus.training.saving.files import KEY, OWN_FILES
from cumulus.training.saving.layouts import OwnFiles
from lightning_cumulus.adapter import Internals
from lightning_cumulus.state.models.whole import WholeModel
from lightning_cumulus.state.start_hooks import has_own_start_hooks

_TAG = "checkpoint"


class ZeroModel(WholeModel):
    """The engine is shown a scratch folder, while its writes and reads go through the store."""

    shows_parameters = False

    def __init__(self, internals: Internals, ranks: Ranks) -> None:
        super().__init__(internals, ranks)
        zero = self._strategy.config.get("zero_optimization") or {}
        if any((zero.get(name) or {}).get("device") == "nvme" for name in ("offload_optimizer", "offload_param")):
            raise CumulusError("CumulusCallback cannot save what DeepSpeed offloads to NVMe. Offload to the CPU.")
        self._note_shapes_before_setup(f"ZeRO {zero.get('stage', 0)}")

    def layout(self) -> OwnFiles:
        return OwnFiles(self._ranks, self._module)

    def dump(self) -> dict[str, Any]:
        engine, files = self._strategy.model, {}

        def hold(_: object, state_dict: Any, path: str) -> None:
            files[PurePath(path).name] = state_dict

        with tempfile.TemporaryDirectory() as folder, patched(engine.checkpoint_engine, "save", hold):
            engine.save_checkpoint(folder, tag=_TAG, client_state={}, save_latest=False)
        with (
            patched(self._strategy, "lightning_module_state_dict", lambda _: {}),
            patched(self._strategy, "optimizer_state", lambda *_: {}),
        ):
            return {**super().dump(), OWN_FILES: files}

    def gradients(self) -> dict[str, Any]:
        """A save comes only after the engine has stepped, which clears them."""
        return {}

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        if (count := len(checkpoint[KEY]["ranks"])) != self._ranks.size:
            raise CumulusError(
                f"DeepSpeed saved this run on {count} ranks, and cannot load it on {self._ranks.size}. Use {count}."
            )
        # The engine loads the weights and the optimizer as one. Only start hooks can look at them before the end.
        self._load_with(lambda saved, _: self._load(saved) if has_own_start_hooks(self._trainer) else None, self._load)

    def _load(self, checkpoint: dict[str, Any]) -> None:
        engine, stored = self._strategy.model, checkpoint[OWN_FILES]

        def read(_: object, path: str, map_location: object = None) -> Any:
            with stored.open(PurePath(path).name) as stream:
                return snapshot.load(stream, "torch")

        with tempfile.TemporaryDirectory() as folder, patched(engine.checkpoint_engine, "load", read):
            Path(folder, _TAG).mkdir()
            for file in stored.files:  # It looks which are there before it reads them.
                Path(folder, _TAG, file.name).touch()
            strict = self._module.strict_loading
            path, _ = engine.load_checkpoint(folder, _TAG, load_module_strict=strict, load_lr_scheduler_states=False)
        if path is None:
            raise CumulusError(f"DeepSpeed finds nothing that it can load in {stored.location.url}.")
