"""Makes preemption invisible to a Lightning script, and reports its true GPU memory."""

from importlib.machinery import PathFinder
from importlib.util import find_spec

__all__ = [
    "CumulusCallback",
    "CumulusCheckpointIO",
    "CumulusShardedStrategy",
    "CumulusStrategy",
    "consolidate",
    "load_weights",
]

# A job may have `pytorch_lightning` alone, and even a `lightning.py` of its own. Attaching takes none of these.
if PathFinder.find_spec("pytorch", getattr(find_spec("lightning"), "submodule_search_locations", None) or []) is None:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ModuleNotFoundError(f"{name} needs the `lightning` package. Install it.", name="lightning")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

else:
    from lightning.pytorch.strategies import StrategyRegistry

    from lightning_cumulus.adapter import intercept_cluster_detection
    from lightning_cumulus.callback import CumulusCallback
    from lightning_cumulus.checkpoints.export import consolidate, load_weights
    from lightning_cumulus.checkpoints.io import CumulusCheckpointIO
    from lightning_cumulus.strategies.ddp import CumulusStrategy
    from lightning_cumulus.strategies.environment import cluster_environment
    from lightning_cumulus.strategies.sharded import CumulusShardedStrategy

    StrategyRegistry.register("cumulus", CumulusStrategy, description="DDP that survives preemption", override=True)
    StrategyRegistry.register(
        "cumulus_sharded", CumulusShardedStrategy, description="FSDP2 that survives preemption", override=True
    )
    intercept_cluster_detection(("cumulus", "cumulus_sharded"), cluster_environment)
