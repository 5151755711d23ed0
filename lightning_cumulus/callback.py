"""`CumulusCallback`."""

import os
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from cumulus.errors import CumulusError
from lightning_cumulus.launch import Supervised, intercept
from lightning_cumulus.options import Options


class CumulusCallback(Callback, Supervised):
    """Saves on SIGTERM, SIGUSR1 and Ctrl-C, and periodically; resumes exactly when the command is run again.

    After a preemption the process exits with status 75. The callback also records the run's parameters, metrics and
    peak GPU memory for MLflow.

    Args:
        checkpoint_dir: A folder or an fsspec URL. By default the job's own, or one in CUMULUS_HOME.
        name: Tells this fit from the script's others. By default the line that calls `fit` and its loops do.
        every_n_steps: Also save after this many optimizer steps.
        every_seconds: Also save after this much time. None turns it off.
        keep_last: How many of the newest checkpoints are kept.
        keep_epochs: Epochs, counted from 0, whose last step is saved and kept for good.
        skip_parameters: Patterns such as "backbone.*" for parameters that the script loads again by itself.
        skip_frozen: Skip all parameters that need no gradient.
        resume: If False, an interrupted run of the same command is left as it is, and a new one starts.
        requeue: Whether a plain `sbatch` job puts itself back in Slurm's queue.
    """

    def __init__(
        self,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        every_n_steps: int | None = None,
        every_seconds: float | None = Options.every_seconds,
        keep_last: int = Options.keep_last,
        keep_epochs: Sequence[int] = (),
        skip_parameters: Sequence[str] = (),
        skip_frozen: bool = False,
        resume: bool = True,
        requeue: bool = True,
    ) -> None:
        self.options = Options.checked(
            checkpoint_dir=checkpoint_dir,
            name=name,
            every_n_steps=every_n_steps,
            every_seconds=every_seconds,
            keep_last=keep_last,
            keep_epochs=keep_epochs,
            skip_parameters=skip_parameters,
            skip_frozen=skip_frozen,
            resume=resume,
            requeue=requeue,
        )
        intercept()  # `pytorch_lightning` may have been imported since this module was.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not self.is_supervised:
            raise CumulusError(
                "CumulusCallback came too late for this fit. Import lightning_cumulus before calling it."
            )


intercept()
