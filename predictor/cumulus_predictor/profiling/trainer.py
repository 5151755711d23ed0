"""A job under Lightning's Trainer, which frees outputs and gradients at other moments than a plain loop."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy

from cumulus_predictor.jobs.loop import Job
from cumulus_predictor.plan import Plan

# The weights are in their type already, so Lightning is left with the scaling of fp16 gradients.
_PRECISIONS: dict[str | None, Any] = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


class _Module(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self.networks = torch.nn.ModuleList([*job.companions, job.model])

    def training_step(self, _batch: object) -> torch.Tensor:
        # The job enters autocast itself, for just the networks that its workload says run in it.
        with torch.autocast(self.device.type, enabled=False):
            return self._job.forward()[0]

    def configure_optimizers(self) -> Any:
        return self._job.optimizers


class _StayingOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would copy the model and the optimizer's state to the host, which takes longer than the steps."""


def fit(job: Job, plan: Plan, device: str, steps: int) -> None:
    accumulated = max(plan.micro_batches)
    trainer = Trainer(
        accelerator=device,
        devices=1,
        strategy=_StayingOnDevice("cuda:0" if device == "cuda" else device),
        plugins=[LightningEnvironment()],
        precision=_PRECISIONS.get(plan.workload.autocast_dtype, "32-true"),
        accumulate_grad_batches=accumulated,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(_Module(job), train_dataloaders=range(steps * accumulated))
