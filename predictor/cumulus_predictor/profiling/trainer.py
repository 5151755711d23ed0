"""A job under Lightning's Trainer, which frees outputs and gradients at other moments than a plain loop."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy

from cumulus_predictor.jobs.loop import ModelJob
from cumulus_predictor.plan import Plan


class _Module(LightningModule):
    def __init__(self, job: ModelJob) -> None:
        super().__init__()
        self._job = job
        self.networks = torch.nn.ModuleList([*job.companions, job.model])

    def training_step(self, _batch: object) -> torch.Tensor:
        return self._job.forward()[0]

    def configure_optimizers(self) -> Any:
        return self._job.optimizers


class _StayingOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would copy the model and the optimizer's state to the host, which takes longer than the steps."""


def fit(job: ModelJob, plan: Plan, device: str, steps: int) -> None:
    """The job enters autocast itself, and Lightning gets no `precision`.

    Its gradient scaler holds no memory to speak of, but it skips each update whose gradients overflow. In so few steps
    that can be all of them, and the optimizer's state would be missing from the peak.
    """
    accumulated = max(plan.micro_batches)
    trainer = Trainer(
        accelerator=device,
        devices=1,
        strategy=_StayingOnDevice("cuda:0" if device == "cuda" else device),
        plugins=[LightningEnvironment()],
        accumulate_grad_batches=accumulated,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(_Module(job), train_dataloaders=range(steps * accumulated))
