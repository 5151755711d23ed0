"""How a strategy holds the weights and the optimizers' state, and so how they are saved and put back."""

from cumulus.errors import InputError
from lightning_cumulus.adapter import Internals
from lightning_cumulus.state.models.flat import FlatModel
from lightning_cumulus.state.models.meshed import MeshedModel
from lightning_cumulus.state.models.whole import WholeModel
from lightning_cumulus.state.models.zero import ZeroModel

__all__ = ["WholeModel", "kind_of_model"]


def kind_of_model(internals: Internals) -> type[WholeModel]:
    strategies, strategy = internals.lightning("strategies"), internals.trainer.strategy
    if isinstance(strategy, strategies.FSDPStrategy):
        return FlatModel
    if isinstance(strategy, strategies.ModelParallelStrategy):
        return MeshedModel
    if isinstance(strategy, strategies.DeepSpeedStrategy):
        return ZeroModel
    is_whole = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if is_whole and not isinstance(strategy, strategies.XLAStrategy):
        return WholeModel
    fix = "Use one device, DDP, FSDP, DeepSpeed or ModelParallelStrategy."
    raise InputError("strategy", type(strategy).__name__, "is not one that CumulusCallback can resume", fix)
