"""A few real training steps of a job with random weights."""

import torch
from torch import nn

from cumulus_predictor.jobs import build_job
from cumulus_predictor.jobs.loop import ModelJob, optimizers_for, phases
from cumulus_predictor.plan import Plan

# The allocator's cache can still grow in the third step, after the tensors have settled in the second.
STEPS = 4
_WEIGHT_SPREAD = 0.02


def run_steps(plan: Plan, loop: str, device: str) -> ModelJob:
    job = build_job(plan, device, weights_on="meta")
    fill_weights(job, device)
    averages = [parameter.detach().clone() for parameter in job.trained() if plan.workload.ema]
    job.optimizers = optimizers_for(job, plan) if plan.training else []
    if loop == "lightning":
        from cumulus_predictor.profiling.trainer import fit

        fit(job, plan, device, STEPS)
    else:
        for _ in range(STEPS // len(plan.micro_batches)):
            list(phases(job, plan))
    del averages
    return job


def fill_weights(job: ModelJob, device: str) -> None:
    """Each weight arrives once, in its final type, as from a checkpoint. Building and casting would peak higher.

    Swapping keeps each tensor's identity, so tied weights stay tied.
    """
    networks = nn.ModuleList([*job.companions, job.model])
    for tensor in (*networks.parameters(), *networks.buffers()):
        filled = torch.zeros_like(tensor, device=device)
        is_weight = isinstance(tensor, nn.Parameter)
        if tensor.is_floating_point():
            filled.uniform_(-_WEIGHT_SPREAD if is_weight else 0, _WEIGHT_SPREAD)  # A buffer may be a variance.
        if is_weight:
            filled = nn.Parameter(filled, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, filled)
