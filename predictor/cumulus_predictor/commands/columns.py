"""The names that other tools and people give to a table's columns, and what is said of those that nobody knows."""

from collections.abc import Collection
from dataclasses import fields

from cumulus.profiles.profile import Profile
from cumulus.text.console import printable
from cumulus_predictor.correction.evidence import CHOICES, SIZES

PEAK_COLUMNS = {f"peak_{name}": name for name in ("allocated_bytes", "reserved_bytes", "device_bytes")}
PROFILE_FIELDS = tuple(item.name for item in fields(Profile))
PROFILE_COLUMNS = (*PROFILE_FIELDS, *PEAK_COLUMNS, "format_version")

# Not `train_batch_size` or `dtype`: the first may count all GPUs, and the second may be autocast's.
USUAL_NAMES = {
    "model": "model_name model_id base_model model_name_or_path",
    "gpu": "gpu_type gpu_model",
    "gpu_count": "num_gpus n_gpus world_size",
    "batch_size": "batch bs bsz mbs micro_batch micro_batch_size per_device_batch_size per_device_train_batch_size",
    "sequence_length": "seq seq_len seq_length sequence_len max_seq_len max_seq_length max_length context_length "
    "cutoff_len block_size",
    "image_size": "resolution img_size",
    "frames": "num_frames",
    "weights_dtype": "torch_dtype",
    "optimizer": "optim",
    "gradient_accumulation": "gradient_accumulation_steps grad_accum grad_accum_steps accumulate_grad_batches",
    "gradient_checkpointing": "activation_checkpointing grad_checkpointing grad_ckpt",
    "attention": "attn_implementation",
    "lora_rank": "lora_r",
    "lora_targets": "target_modules lora_target_modules",
    "peak_allocated_bytes": "max_memory_allocated",
    "peak_reserved_bytes": "max_memory_reserved",
}

_MOST_SHOWN = 8


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in list(names)[:_MOST_SHOWN])
    return printable(shown + (f" and {len(names) - _MOST_SHOWN:,} more" if len(names) > _MOST_SHOWN else ""))


def ignored_beside(ignored: Collection[str], assumed: Collection[str]) -> str:
    return (
        f"{', '.join(assumed)} had to be assumed, while these columns were ignored: {_listed(ignored)}. "
        "If one of them holds such a setting, rename it."
    )


def unknown_beside_assumed(ignored: Collection[str], assumed: Collection[str]) -> str | None:
    """For one row of a table of workloads, which may be an export of the history."""
    unknown = [name for name in ignored if name not in PROFILE_COLUMNS]
    settings = [name for name in (*SIZES, *CHOICES) if name in assumed]
    return ignored_beside(unknown, settings) if unknown and settings else None
