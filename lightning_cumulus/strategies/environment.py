"""Where a strategy's ranks come from: a Cumulus job, torchrun, srun, or the strategy itself."""

import os
import socket
from dataclasses import dataclass

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment


@dataclass(frozen=True)
class RankLayout:
    nodes: int
    ranks_per_node: int


class _Srun(SLURMEnvironment):
    """Lightning's own refuses `srun --ntasks`, and checks the allocation's numbers instead of this step's."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, None

    @property
    def main_address(self) -> str:
        if "MASTER_ADDR" not in os.environ and os.environ.get("SLURM_STEP_NUM_NODES") == "1":
            return "127.0.0.1"
        name = super().main_address
        try:
            socket.getaddrinfo(name, None)
        except socket.gaierror:  # A node's name in Slurm need not be a host name.
            return os.environ.get("SLURM_LAUNCH_NODE_IPADDR", name)
        return name

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The strategy takes both from Slurm."""


def external_launch() -> RankLayout | None:
    """The ranks that something else has started. A Cumulus job sets the variables that torchrun does."""
    if TorchElasticEnvironment.detect():
        size, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        return RankLayout(size // per_node, per_node)
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))) > 1:
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", "1"))
        return RankLayout(nodes, tasks // nodes)
    return None


def cluster_environment() -> ClusterEnvironment | None:
    """None leaves the choice to Lightning."""
    if TorchElasticEnvironment.detect() or "SLURM_JOB_ID" not in os.environ:
        return None
    # A lone process in an allocation must start the other ranks. Lightning would wait for Slurm to do so.
    return _Srun() if external_launch() else LightningEnvironment()
