"""DeepSpeed's JSON file."""

from cumulus.errors import InputError
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS, ADDS_MUCH, EITHER, SAVES_STATE, SAVES_WEIGHTS
from cumulus_predictor.recipes.keys import KeyEntry, Keys

# The Trainer stops if the batch here differs from its own.
_HARMLESS = """
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping scheduler
    steps_per_print wall_clock_breakdown zero_allow_untested_optimizer zero_force_ds_cpu_optimizer tensorboard wandb
"""
_HARMLESS_IN_ZERO = """
    overlap_comm contiguous_gradients allgather_partitions reduce_scatter round_robin_gradients sub_group_size
    *gather_16bit_weights_on_model_save *gather_fp16_weights_on_model_save
"""
_USUAL_ELEMENTS = {
    "allgather_bucket_size": 5e8,
    "stage3_prefetch_bucket_size prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold param_persistence_threshold": 1e6,
    "stage3_max_live_parameters max_live_parameters": 1e9,
    "stage3_max_reuse_distance max_reuse_distance": 1e9,
}


def read_deepspeed(draft: RecipeDraft, entry: KeyEntry) -> None:
    """`entry` names the file, or holds its settings."""
    keys = draft.open(entry)
    zero = Keys.from_entry(keys["zero_optimization"])
    for_state, for_weights = (Keys.from_entry(zero[f"offload_{name}"])["device"] for name in ("optimizer", "param"))
    read_stage(draft, zero["stage"], for_state, for_weights)
    if (bucket := zero["reduce_bucket_size"]) and (
        elements := _elements(bucket, draft.config.get("hidden_size", 0) ** 2)
    ):
        draft.set("zero_bucket_size", elements, bucket)
    for names, usual in _USUAL_ELEMENTS.items():
        if (size := zero[names]) and _elements(size, 0) > usual:
            draft.leave_out(size, ADDS)
    for dtype in ("bf16", "fp16"):
        if (enabled := Keys.from_entry(keys[dtype])["enabled"]).word() != "auto" and enabled.flag():
            draft.set("autocast_dtype", dtype, enabled)
    if optimizer := Keys.from_entry(keys["optimizer"])["type"]:
        draft.set("optimizer", "adamw", optimizer)
        draft.set("optimizer_implementation", "fused", optimizer)
        if optimizer.word() not in ("adam", "adamw"):
            draft.leave_out(optimizer, EITHER)
    draft.leave_out_rest(zero, _HARMLESS_IN_ZERO, {SAVES_STATE: "cpu_offload"})
    draft.leave_out_rest(keys, _HARMLESS, {EITHER: "compile tensor_parallel"})


def read_stage(
    draft: RecipeDraft, stage: KeyEntry, optimizer_device: KeyEntry, weights_device: KeyEntry, default: str = "0"
) -> None:
    number = stage.choice("0 1 2 3", default)
    draft.shard("ddp" if number == "0" else f"zero{number}", stage)
    if number == "0":  # It still keeps fp32 copies of what is trained.
        draft.leave_out(stage, ADDS_MUCH)
    elif optimizer_device.is_on and weights_device.is_on and number == "3":
        draft.set("offload", "parameters", weights_device)
    elif optimizer_device.is_on:
        draft.set("offload", "optimizer", optimizer_device)
    elif weights_device.is_on and number == "3":
        draft.leave_out(weights_device, SAVES_WEIGHTS)


def _elements(size: KeyEntry, automatic: int) -> int:
    try:
        return automatic if size.word() == "auto" else round(float(size.word()))
    except (OverflowError, ValueError):
        raise InputError(size.label, size.value, "is not a size", 'Write a number such as 5e8, or "auto".') from None
