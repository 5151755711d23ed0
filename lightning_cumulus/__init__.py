"""Makes preemption invisible to a Lightning script, and reports its true GPU memory."""

from lightning_cumulus.callback import CumulusCallback
from lightning_cumulus.checkpoints.io import CumulusCheckpointIO

__all__ = ["CumulusCallback", "CumulusCheckpointIO"]
