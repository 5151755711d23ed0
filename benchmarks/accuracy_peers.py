"""What two other estimators say of a run, in bytes. None where one refuses the job or has no such quantity."""

import io
from contextlib import redirect_stderr

from accelerate.commands.estimate import estimate_training_usage  # type: ignore[import-untyped,unused-ignore]
from fitcheck import config_parser, estimator  # type: ignore[import-untyped,unused-ignore]
from fitcheck.gpu_db import get_gpu  # type: ignore[import-untyped,unused-ignore]

from cumulus.units import MIB
from cumulus_predictor.catalogue.models import catalogue_entries
from cumulus_predictor.plan import Plan

_ACCELERATE_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def _parameters(plan: Plan) -> int | None:
    return next((entry["parameters"] for entry in catalogue_entries() if entry["names"][0] == plan.model.name), None)


def accelerate(plan: Plan, _quantity: str) -> float | None:
    """The peak that `accelerate estimate-memory` prints: one figure, from the model's size and type alone."""
    parameters = _parameters(plan)
    if plan.model.kind != "language" or not parameters:
        return None
    return float(max(estimate_training_usage(4 * parameters, _ACCELERATE_DTYPES[plan.compute_dtype]).values()))


def fitcheck(plan: Plan, quantity: str) -> float | None:
    """Its total stands for device bytes, and its total less its overhead for allocated bytes."""
    workload, parameters = plan.workload, _parameters(plan)
    if quantity == "reserved" or workload.gpu_count > 1 or plan.head != "causal-lm" or not parameters:
        return None
    try:
        # Its public reader fetches from the hub, so these are the two steps that follow the fetch.
        config_parser._reject_unsupported(plan.model.config, plan.model.name)
        with redirect_stderr(io.StringIO()):
            sizes = config_parser._parse_fields(plan.model.config)
        training = estimator.TrainingConfig(
            precision=plan.compute_dtype,
            quantization=plan.quantization.removesuffix("-dq"),
            double_quant=plan.quantization.endswith("-dq"),
            optimizer=(workload.optimizer or "").removeprefix("paged-"),
            optimizer_dtype="fp32" if (plan.adapter_size if plan.lora_rank else plan.weight_size) == 4 else "bf16",
            batch_size=plan.batch_size,
            seq_len=plan.sequence_length,
            lora_rank=plan.lora_rank or None,
            lora_targets=list(plan.targets.names),
            grad_checkpoint=workload.gradient_checkpointing,
            flash_attn=plan.attention != "eager",
        )
        model = config_parser.ModelConfig(name=plan.model.name, num_params=parameters, **vars(sizes))
        gpu = get_gpu("t4") if plan.gpu.name == "T4" else get_gpu(vram_mib=plan.gpu.memory_mib)
        report = estimator.estimate(model, training, gpu)
    except (ValueError, config_parser.UnsupportedModelError):
        return None
    return float(MIB * (report.total_mib - (report.overhead_mib if quantity == "allocated" else 0)))
