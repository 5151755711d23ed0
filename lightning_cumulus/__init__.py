"""Makes preemption invisible to a Lightning script, and reports its true GPU memory."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_cumulus.adapter import intercept_cluster_detection
from lightning_cumulus.callback import CumulusCallback
from lightning_cumulus.checkpoints.export import consolidate, load_weights
from lightning_cumulus.checkpoints.io import CumulusCheckpointIO
from lightning_cumulus.strategies.ddp import CumulusStrategy
from lightning_cumulus.strategies.environment import cluster_environment
from lightning_cumulus.strategies.sharded import CumulusShardedStrategy

__all__ = [
    "CumulusCallback",
    "CumulusCheckpointIO",
    "CumulusShardedStrategy",
    "CumulusStrategy",
    "consolidate",
    "load_weights",
]

StrategyRegistry.register("cumulus", CumulusStrategy, description="DDP that survives preemption", override=True)
StrategyRegistry.register(
    "cumulus_sharded", CumulusShardedStrategy, description="FSDP2 that survives preemption", override=True
)
intercept_cluster_detection(("cumulus", "cumulus_sharded"), cluster_environment)
