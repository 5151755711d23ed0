"""DeepSpeed's JSON file."""

from cumulus_predictor.recipes.draft import Draft
from cumulus_predictor.recipes.gaps import ADDS, ADDS_MUCH, EITHER, SAVES_STATE, SAVES_WEIGHTS
from cumulus_predictor.recipes.keys import Entry, Keys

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
    "reduce_bucket_size": 5e8,
    "allgather_bucket_size": 5e8,
    "stage3_prefetch_bucket_size prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold param_persistence_threshold": 1e6,
    "stage3_max_live_parameters max_live_parameters": 1e9,
    "stage3_max_reuse_distance max_reuse_distance": 1e9,
}


def read_deepspeed(draft: Draft, entry: Entry) -> None:
    """`entry` names the file, or holds its settings."""
    keys = draft.open(entry)
    zero = Keys.from_entry(keys["zero_optimization"])
    for_state, for_weights = (Keys.from_entry(zero[f"offload_{name}"])["device"] for name in ("optimizer", "param"))
    read_stage(draft, zero["stage"], for_state, for_weights)
    for names, usual in _USUAL_ELEMENTS.items():
        if (size := zero[names]).is_on and size.word() != "auto" and _exceeds(size, usual):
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


def read_stage(draft: Draft, stage: Entry, optimizer_device: Entry, weights_device: Entry, default: str = "0") -> None:
    number = stage.choice("0 1 2 3", default)
    draft.set("sharding", "ddp" if number == "0" else f"zero{number}", stage)
    if number == "0":  # It still keeps fp32 copies of what is trained.
        draft.leave_out(stage, ADDS_MUCH)
    if optimizer_device.is_on:
        draft.leave_out(optimizer_device, SAVES_STATE)
    if weights_device.is_on and number == "3":
        draft.leave_out(weights_device, SAVES_WEIGHTS)


def _exceeds(size: Entry, usual: float) -> bool:
    try:
        return float(size.word()) > usual
    except ValueError:
        return True
