"""One device and DDP, and our own strategies, which save and load like those."""

from typing import Any

from cumulus.training import identity
from cumulus.training.agreement import Ranks
from cumulus.training.saving import shards
from cumulus.training.saving.files import KEY
from cumulus.training.saving.layouts import SingleFile
from lightning_cumulus.adapter import Internals
from lightning_cumulus.state.start_hooks import has_own_start_hooks
from lightning_cumulus.state.weights import Weights


class WholeModel:
    """The other kinds derive from it. All ranks call every method but `shapes`."""

    shows_parameters = True
    """Whether the module's parameters keep their names and shapes, so that they can be counted and left out."""

    def __init__(self, internals: Internals, ranks: Ranks) -> None:
        self._internals, self._ranks = internals, ranks
        self._trainer, self._strategy = internals.trainer, internals.trainer.strategy
        self._module, self._early_shapes = internals.trainer.lightning_module, ""

    def layout(self) -> SingleFile:
        layout: SingleFile = getattr(self._strategy, "checkpoint_layout", SingleFile)(self._ranks)
        return layout

    def shapes(self) -> str:
        """The same for models that can load each other's checkpoints."""
        return self._early_shapes or identity.layout(self._module)

    @property
    def replicas(self) -> int:
        """How many ranks see batches of their own."""
        return self._ranks.size

    @property
    def has_workload(self) -> bool:
        """Whether a `Workload` can describe it. A wrong one would mislead the predictor."""
        return self.shows_parameters and self.replicas == self._ranks.size

    def saved_rank(self, saved: dict[str, Any]) -> int | None:
        """The rank whose own state this one goes on with, or None for a rank that is new."""
        return self._ranks.rank if self._ranks.rank < len(saved["ranks"]) else None

    def dump(self) -> dict[str, Any]:
        """Lightning's checkpoint."""
        return self._internals.dump_checkpoint()

    def gradients(self) -> dict[str, Any]:
        """Those that the checkpoint holds for all ranks."""
        return {name: shards.settled(value.grad) for name, value in self._module.named_parameters()}

    def own_state(self, *, with_gradients: bool) -> dict[str, Any]:
        """What only this rank has."""
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """The weights and the optimizers have been loaded, on as many ranks as saved them."""

    def prepare(self, checkpoint: dict[str, Any]) -> Weights | None:
        """Lightning is about to restore `checkpoint`. Returns what keeps the weights through the start hooks."""
        self._internals.widen_weights()
        return Weights(self._internals, checkpoint) if has_own_start_hooks(self._trainer) else None

    def _note_shapes_before_setup(self, kind: str) -> None:
        """For a strategy after whose setup they are those of one rank's pieces, and whose checkpoints are its own."""

        def note() -> None:
            self._early_shapes = identity.digest([kind, identity.layout(self._module)])

        self._internals.before(self._strategy, "setup", note)

    def _load_with(self, weights: Any, optimizers: Any) -> None:
        """Lightning's sharded strategies load from a path of their own format, and do nothing with a dictionary."""

        def load_weights(original: Any, checkpoint: dict[str, Any], strict: bool = True) -> None:
            (weights if KEY in checkpoint else original)(checkpoint, strict)

        def load_optimizers(original: Any, checkpoint: dict[str, Any]) -> None:
            (optimizers if KEY in checkpoint else original)(checkpoint)

        self._internals.patch(self._strategy, "load_model_state_dict", load_weights)
        self._internals.patch(self._strategy, "load_optimizer_state_dict", load_optimizers)
