"""FSDP's settings, as the Trainer, axolotl and Accelerate each spell them."""

from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS, ADDS_MUCH, EITHER, SAVES_WEIGHTS
from cumulus_predictor.recipes.keys import KeyEntry, Keys

_HARMLESS = """
    *state_dict_type *cpu_ram_efficient_loading *sync_module_states *use_orig_params *transformer_layer_cls_to_wrap
    *_prefetch *_prefetch_policy *limit_all_gathers *min_num_params *cpu_offload_pin_memory
"""
_NUMBERED = {"1": "full_shard", "2": "shard_grad_op", "3": "no_shard", "4": "hybrid_shard", "5": "hybrid_shard_zero2"}


def read_fsdp(draft: RecipeDraft, switch: KeyEntry, keys: Keys, version: str) -> None:
    """`switch` turned it on, and may hold words such as "full_shard offload". `version` counts if `keys` give none."""
    strategy = keys["sharding_strategy fsdp_sharding_strategy reshard_after_forward fsdp_reshard_after_forward"]
    words = f"{switch.word() if switch.name == 'fsdp' else ''} {_NUMBERED.get(strategy.word(), strategy.word())}"
    wrapping = keys["auto_wrap_policy fsdp_auto_wrap_policy"]
    is_second = keys["version fsdp_version"].choice("1 2", version) == "2"
    if "no_shard" in words:
        draft.shard("ddp", strategy or switch)
    elif "shard_grad_op" in words or "zero2" in words or strategy.word() == "false" or wrapping.word() == "no_wrap":
        # All weights are then whole at once, as under ZeRO 2.
        cause = wrapping if wrapping.word() == "no_wrap" else strategy or switch
        draft.shard("zero2", cause)
        draft.leave_out(cause, EITHER)
    else:
        draft.shard("fsdp2" if is_second else "fsdp", switch)
    if "hybrid" in words:
        draft.leave_out(strategy or switch, ADDS_MUCH)
    if wrapping.word() == "size_based_wrap":
        draft.leave_out(wrapping, ADDS)
    if (offload := keys["offload_params fsdp_offload_params cpu_offload"]).flag() or "offload" in words:
        if draft.values["sharding"].startswith("fsdp"):
            draft.set("offload", "parameters", offload if offload.flag() else switch)
        else:
            draft.leave_out(offload if offload.flag() else switch, SAVES_WEIGHTS)
    if (checkpointing := keys["activation_checkpointing fsdp_activation_checkpointing"]).flag():
        draft.set("gradient_checkpointing", True, checkpointing)
    draft.leave_out_rest(keys, _HARMLESS, {})
