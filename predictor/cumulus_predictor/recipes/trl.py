"""TRL's `trl sft`, `trl dpo` and their kin. The keys and their defaults follow the source of TRL 1.20."""

import re

from cumulus_predictor.plan.notes import WHOLE_LOGITS
from cumulus_predictor.recipes import launcher, models, trainer
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS, EITHER, SAVES_ACTIVATIONS
from cumulus_predictor.recipes.keys import Keys

_RELEASE = (1, 20)
_HARMLESS = """
    dataset_* datasets streaming test_split_size ignore_bias_buffers chat_template_path eos_token pad_token
    truncation_mode shuffle_dataset packing_strategy eval_packing padding_free pad_to_multiple_of completion_only_loss
    assistant_only_loss loss_type loss_weights router_aux_loss_coef use_rslora lora_* bnb_4bit_* use_bnb_nested_quant
    beta label_smoothing disable_dropout f_divergence_type f_alpha_divergence_coef ld_alpha discopop_tau ref_model_*
    center_rewards_coefficient desirable_weight undesirable_weight max_prompt_length accelerator_config
"""
_EFFECTS = {
    **trainer.EFFECTS,
    EITHER: f"{trainer.EFFECTS[EITHER]} precompute_ref_batch_size sync_ref_model use_weighting",
}
_MARKS = {
    "grpo": "reward_funcs reward_model_name_or_path num_generations max_completion_length use_vllm",
    "kto": "desirable_weight undesirable_weight",
    "dpo": "beta precompute_ref_log_probs f_divergence_type ld_alpha sync_ref_model max_prompt_length loss_weights",
    "reward": "center_rewards_coefficient",
}
_SFT_LOSSES = ("nll", "dft", "chunked_nll")


def likely_task(keys: Keys) -> str:
    """A file does not say which of TRL's commands it is for, but some keys belong to only one."""
    marked = (task for task, names in _MARKS.items() if any(name in keys for name in names.split()))
    return next(marked, "sft" if keys["loss_type"].word("nll") in _SFT_LOSSES else "dpo")


def read(draft: RecipeDraft, keys: Keys, task: str) -> None:
    if task not in ("sft", "dpo", "kto", "reward"):
        draft.refuse(f"`trl {task}`")
    _read_model(draft, keys)
    # TRL hands the keys that it does not know to the launcher.
    launcher.read_launcher(draft, keys, is_accelerate="nproc_per_node" not in keys)
    release = tuple(map(int, re.findall(r"\d+", draft.installed("trl") or "")[:2]))
    if release and release < (1, 0):
        draft.leave_out(f"the other defaults of TRL {draft.installed('trl')}", EITHER)
    trainer.read_arguments(draft, keys)
    _read_data(draft, keys)
    draft.copy("gradient_checkpointing", keys["gradient_checkpointing activation_checkpointing"], True)
    if not keys["bf16"]:
        draft.set("autocast_dtype", "bf16", keys["bf16"])
    trainer.read_autocast(draft, keys)
    _read_adapters(draft, keys, is_current=release >= _RELEASE)
    launcher.read_sharding(draft, keys)
    _read_task(draft, keys, task, is_current=release >= _RELEASE)
    draft.leave_out_rest(Keys.from_entry(keys["env"]), "*", {EITHER: "PYTORCH_* ACCELERATE_* FSDP_*"})
    draft.leave_out_rest(keys, f"{trainer.HARMLESS} {launcher.HARMLESS} {_HARMLESS}", _EFFECTS)


def _read_model(draft: RecipeDraft, keys: Keys) -> None:
    stored = models.read_model(draft, keys["model_name_or_path"])
    loading = Keys.from_entry(keys["model_init_kwargs"])
    outer, attention = keys["dtype torch_dtype"], keys["attn_implementation"]
    dtype = loading["dtype torch_dtype"] or outer
    draft.set("weights_dtype", stored if dtype.word() == "auto" else dtype.word("fp32"), dtype)
    trainer.read_attention(draft, loading["attn_implementation"] or attention)
    draft.leave_out_rest(loading, "revision trust_remote_code token cache_dir low_cpu_mem_usage", {})


def _read_data(draft: RecipeDraft, keys: Keys) -> None:
    length = keys["max_length max_seq_length"]
    if "max_length" in keys and not length.is_on:
        draft.refuse("a job without a max_length, whose longest sample decides")
    draft.copy("sequence_length", length, 1024)
    draft.set("variable_length", not keys["packing"].flag(), keys["packing"])


def _read_adapters(draft: RecipeDraft, keys: Keys, *, is_current: bool) -> None:
    if keys["use_peft"].flag():
        draft.copy("lora_rank", keys["lora_r"], 16)
        draft.copy("lora_dropout", keys["lora_dropout"], 0.05)
        models.read_targets(draft, keys["lora_target_modules"])
        draft.copy("modules_to_save", keys["lora_modules_to_save"])
    four, eight = keys["load_in_4bit"], keys["load_in_8bit"]
    if four.flag():
        draft.set("quantization", "nf4-dq" if keys["use_bnb_nested_quant"].flag() else "nf4", four)
    elif eight.flag():
        draft.set("quantization", "int8", eight)
    if is_current and "quantization" in draft.values:
        draft.set("kbit_upcast", False, "the installed TRL")
        if draft.values.get("autocast_dtype") == "bf16":
            draft.set("adapter_dtype", "bf16", "the installed TRL")


def _read_task(draft: RecipeDraft, keys: Keys, task: str, *, is_current: bool) -> None:
    if task != "sft":
        trainer.train_on_pairs(draft, task, f"the command trl {task}")
    if (cached := keys["precompute_ref_log_probs"]).flag():
        draft.set("reference_model", "cached", cached)
    if (liger := keys["use_liger_kernel use_liger"]).flag():
        if task == "sft" or is_current:
            trainer.use_liger(draft, liger)
        else:
            draft.leave_out(liger, SAVES_ACTIVATIONS)
    if is_current and not (task == "sft" and keys["label_smoothing_factor"].is_on):
        trainer.set_loss(draft, "tiled", "the installed TRL")
    elif is_current:
        draft.leave_out(keys["label_smoothing_factor"], ADDS)
    elif task == "sft" and not draft.values.get("liger"):
        draft.notes.append(WHOLE_LOGITS)
