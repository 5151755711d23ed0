"""Real PyTorch jobs built from configs alone, with random weights. The trace runs them on meta, `profile` on a GPU."""

from typing import TYPE_CHECKING

from cumulus.errors import CumulusError
from cumulus_predictor.plan import Plan

if TYPE_CHECKING:
    from cumulus_predictor.jobs.loop import ModelJob


def build_job(plan: Plan, device: str, *, weights_on: str | None = None) -> "ModelJob":
    """A job that runs on `device`. With `weights_on="meta"` its weights are left for the caller to fill in."""
    import torch

    try:
        build = plan.model.module("job").build
        if plan.model.is_factory:
            return build(plan, device)  # type: ignore[no-any-return]
        with torch.device(weights_on or device):
            job: ModelJob = build(plan, device)
    except ModuleNotFoundError as error:
        if error.name not in ("transformers", "diffusers", "peft"):
            raise
        fix = f"Run `pip install 'lightning-cumulus[{error.name}]'`."
        raise CumulusError(f"Running {plan.model.name} needs the {error.name} package. {fix}") from None
    for network in (job.model, *job.companions):  # `torch.Tensor(...)` makes its tensor on the CPU regardless.
        network.to(weights_on or device)
    return job
