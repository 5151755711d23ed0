"""The arguments of the transformers Trainer, on which all three tools stand."""

from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS, ADDS_MUCH, EITHER, SAVES_ACTIVATIONS, SAVES_STATE
from cumulus_predictor.recipes.keys import KeyEntry, Keys

HARMLESS = """
    output_dir overwrite_output_dir num_train_epochs max_steps learning_rate lr_* warmup_* weight_decay adam_*
    optim_args max_grad_norm average_tokens_across_devices tf32 neftune_noise_alpha torch_empty_cache_steps logging_*
    log_* disable_tqdm report_to run_name project trackio_* eval_steps eval_delay eval_on_start eval_accumulation_steps
    prediction_loss_only save_* push_to_hub hub_* load_best_model_at_end metric_for_best_model greater_is_better
    ignore_data_skip restore_callback_states_from_checkpoint enable_jit_checkpoint full_determinism seed data_seed
    dataloader_* remove_unused_columns label_names group_by_length train_sampling_strategy length_column_name ddp_*
    skip_memory_metrics do_train do_eval resume_from_checkpoint local_rank include_num_input_tokens_seen
    include_tokens_per_second gradient_checkpointing_kwargs activation_checkpointing_kwargs trust_remote_code
    low_cpu_mem_usage model_revision lora_alpha torch_compile_* liger_kernel_config
"""
EFFECTS = {
    SAVES_ACTIVATIONS: "auto_find_batch_size activation_offloading",
    ADDS: "label_smoothing_factor use_dora peft_use_dora predict_with_generate",
    ADDS_MUCH: "lora_target_parameters",
    EITHER: "torch_compile fp8 parallelism_config",
}

_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_hf"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit"), "adamw-8bit"),
    "paged_adamw_32bit": "paged-adamw",
    "paged_adamw_8bit": "paged-adamw-8bit",
    "lion_32bit": "lion",
    "adafactor": "adafactor",
    "sgd": "sgd",
}
_SMALLER_THAN_ADAMW = ("8bit", "4bit", "fp8", "galore", "apollo", "lomo", "lion", "came", "rmsprop", "adagrad")
_KNOWN_TO_LIGER = (
    *("llama", "mistral", "mixtral", "phi3", "granite", "olmo2", "glm4"),
    *("qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"),
)
_USUAL_BATCH = 8


def read_arguments(draft: RecipeDraft, keys: Keys) -> None:
    """Those that TRL and LLaMA-Factory pass on under the Trainer's own names."""
    draft.copy("batch_size", keys["per_device_train_batch_size"], _USUAL_BATCH)
    draft.copy("gradient_accumulation", keys["gradient_accumulation_steps"], 1)
    read_optimizer(draft, keys["optim"])
    batch = keys["per_device_eval_batch_size"]
    if keys["eval_strategy evaluation_strategy"].is_on or keys["do_eval"].flag():
        draft.evaluation = batch or KeyEntry(batch.name, _USUAL_BATCH, "the Trainer's defaults")


def read_optimizer(draft: RecipeDraft, entry: KeyEntry, default: str = "") -> None:
    """Without a name the Trainer chooses by the release of torch, as the estimate does."""
    name = entry.word(default)
    draft.set("optimizer", _OPTIMIZERS.get(name, "adamw"), entry)
    if name in ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused"):
        draft.set("optimizer_implementation", "fused" if name.endswith("fused") else "foreach", entry)
    elif name and name not in _OPTIMIZERS:
        draft.leave_out(entry, SAVES_STATE if any(part in name for part in _SMALLER_THAN_ADAMW) else EITHER)


def read_attention(draft: RecipeDraft, entry: KeyEntry) -> None:
    name = entry.word()
    if name in ("eager", "sdpa", "xformers"):
        draft.set("attention", name, entry)
    elif "flash" in name:
        draft.set("attention", "flash", entry)
    elif name:
        draft.leave_out(entry, EITHER)


def read_autocast(draft: RecipeDraft, keys: Keys) -> None:
    """If neither flag is set, the launcher's choice stays."""
    for dtype in ("bf16", "fp16"):
        if (entry := keys[dtype]).flag():
            draft.set("autocast_dtype", dtype, entry)


def set_loss(draft: RecipeDraft, loss: str, source: KeyEntry | str) -> None:
    if draft.values.get("head") == "causal-lm":
        draft.set("loss", loss, source)


def use_liger(draft: RecipeDraft, entry: KeyEntry, setting: str = "liger", value: object = True) -> None:
    """For a model that Liger does not know, the tools go on without it."""
    if draft.values.get("head") == "causal-lm" and draft.config.get("model_type") in _KNOWN_TO_LIGER:
        draft.set(setting, value, entry)
    else:
        draft.leave_out(entry, SAVES_ACTIVATIONS)


def train_on_pairs(draft: RecipeDraft, method: str, source: KeyEntry | str) -> None:
    """Every such method is sized as DPO, which runs two answers for each sample."""
    draft.set("objective", "dpo", source)
    if method in ("orpo", "simpo", "reward"):
        draft.set("reference_model", "cached", f"{method}, which has none")
    if method in ("kto", "reward"):
        draft.leave_out(f"how {method} differs from DPO", EITHER)
