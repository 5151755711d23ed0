"""Axolotl's YAML. The keys and their defaults follow the source of axolotl 0.21."""

from difflib import get_close_matches

from cumulus.errors import InputError
from cumulus_predictor.recipes import launcher, models, trainer
from cumulus_predictor.recipes.deepspeed import read_deepspeed
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.fsdp import read_fsdp
from cumulus_predictor.recipes.gaps import ADDS, ADDS_MUCH, EITHER, SAVES_ACTIVATIONS, SAVES_STATE, SAVES_WEIGHTS
from cumulus_predictor.recipes.keys import Keys

_HARMLESS = """
    model_type type_of_model revision_of_model is_*_derived_model tokenizer_* processor_* strict datasets dataset_*
    pretraining_dataset pretrain_multipack_* streaming streaming_* shuffle_* skip_prepare_dataset chat_template*
    eot_tokens special_tokens tokens added_tokens_overrides default_system_message train_on_inputs roles_to_train
    num_epochs sample_packing_* eval_sample_packing excess_length_strategy min_sample_len max_prompt_len
    curriculum_sampling liger_layer_norm pad_to_* float32 batch_flattening evals_per_epoch eval_strategy eval_table_size
    eval_max_new_tokens saves_per_epoch early_stopping_patience auto_resume_from_checkpoints loss_watchdog_* gc_*
    cosine_* embedding_lr* loraplus_* wandb_* use_wandb mlflow_* use_mlflow hf_* comet_* use_comet swanlab_* use_swanlab
    use_tensorboard use_trackio profiler_* debug ddp include_tkps resize_token_embeddings_to_32x
    mean_resizing_embeddings fix_untrained_tokens peft_use_rslora lora_fan_in_fan_out lora_r lora_dropout
    lora_target_linear lora_target_modules lora_on_cpu qlora_sharded_model_loading experimental_skip_move_to_device
    embeddings_skip_upcast rl_beta dpo_beta dpo_label_smoothing dpo_loss_* orpo_alpha cpo_alpha simpo_gamma kto_*
    num_labels chunked_cross_entropy_num_chunks fsdp_final_state_dict_type accelerator_config jagged_restart_* otel_*
    use_otel_metrics center_rewards_coefficient
"""
_EFFECTS = {
    SAVES_ACTIVATIONS: f"""{trainer.EFFECTS[SAVES_ACTIVATIONS]} liger_cross_entropy liger_rms_norm_gated
        lora_*_kernel unsloth_* tiled_mlp* flash_attn_* fused_attn_kernel""",
    SAVES_STATE: "unfrozen_parameters lisa_* peft_layers_to_transform spectrum_* freeze_mm_modules",
    SAVES_WEIGHTS: "layer_offloading quantize_moe_experts gptq load_in_*",
    ADDS: f"{trainer.EFFECTS[ADDS]} lora_model_dir relora* qat do_causal_lm_eval do_bench_eval selective_checkpointing",
    ADDS_MUCH: f"{trainer.EFFECTS[ADDS_MUCH]} dp_shard_size eval_sequence_len peft_layer_replication",
    EITHER: f"""{trainer.EFFECTS[EITHER]} flex_attention sage_attention precompute_ref_log_probs
        overrides_of_model_config model_config""",
}
_PARALLEL = {
    "context_parallel_size sequence_parallel_degree": SAVES_ACTIVATIONS,
    "tensor_parallel_size": SAVES_WEIGHTS,
    "expert_parallel_size": SAVES_WEIGHTS,
    "dp_replicate_size": ADDS_MUCH,
}
_OLDER_ATTENTION = {"flash": "flash_attention", "sdpa": "sdp_attention xformers_attention", "eager": "eager_attention"}
_ON_PAIRS = ("dpo", "ipo", "kto", "orpo", "simpo")
_LIGERS_LAYERS = ("liger_rms_norm", "liger_rope", "liger_glu_activation liger_swiglu")


def read(draft: RecipeDraft, keys: Keys, flags: Keys, *, is_accelerate: bool) -> None:
    if (method := keys["rl"]).is_on and method.word() not in _ON_PAIRS:
        draft.refuse(f"{method.word()} ({method.source})")
    if (sweep := keys["sweep"]).is_on:
        draft.refuse(f"axolotl's own sweep ({sweep.source})")
    models.read_model(draft, keys["base_model_config base_model"])
    launcher.read_flags(draft, flags, is_accelerate=is_accelerate)
    _read_task(draft, keys)
    _read_batches(draft, keys)
    _read_precision(draft, keys)
    _read_adapters(draft, keys)
    _read_kernels(draft, keys)
    trainer.read_optimizer(draft, keys["optimizer"], "adamw_torch_fused")
    checkpointing = keys["gradient_checkpointing"]
    offloads = checkpointing.word() in ("offload", "offload_disk", "unsloth")
    draft.set("gradient_checkpointing", offloads or checkpointing.flag(), checkpointing)
    if offloads:
        draft.leave_out(checkpointing, SAVES_ACTIVATIONS)
    _read_sharding(draft, keys)
    is_cast_back = draft.values.get("attention") == "flash" or {"lora_rank", "sharding"} & draft.values.keys()
    if draft.values["weights_dtype"] != "fp32" and not is_cast_back and not _has_plugin(keys, "cut_cross_entropy"):
        draft.leave_out("axolotl's fp32 embeddings without flash attention", ADDS)
    draft.leave_out_rest(keys, f"{trainer.HARMLESS} {_HARMLESS}", _EFFECTS)


def _read_batches(draft: RecipeDraft, keys: Keys) -> None:
    draft.copy("batch_size", keys["micro_batch_size"], 1)
    steps, whole = keys["gradient_accumulation_steps"], keys["batch_size"]
    if whole and not steps:
        draft.set("gradient_accumulation", max(1, whole.count(1) // draft.values["batch_size"]), whole)
    else:
        draft.copy("gradient_accumulation", steps, 1)
    draft.copy("sequence_length", keys["sequence_len"], 512)
    packing = keys["sample_packing"]
    draft.set("variable_length", not packing.flag(), packing)
    validation, tests, batch = keys["val_set_size"], keys["test_datasets"], keys["eval_batch_size"]
    if batch and (validation.is_on or tests.is_on):
        draft.evaluation = batch


def _read_precision(draft: RecipeDraft, keys: Keys) -> None:
    """It loads the weights in the type that it computes in. `auto` is bf16 on any GPU that has it."""
    bf16, fp16, whole_bf16, whole_fp16 = keys["bf16"], keys["fp16"], keys["bfloat16"], keys["float16"]
    if not fp16.flag() if bf16.word("auto") == "auto" else bf16.flag():
        dtype, source = "bf16", bf16
    elif whole_bf16.flag():
        dtype, source = "bf16", whole_bf16
    else:
        dtype, source = ("fp16", fp16) if fp16.flag() else ("fp16", whole_fp16) if whole_fp16.flag() else ("fp32", bf16)
    draft.set("weights_dtype", dtype, source)
    if dtype != "fp32" and source is not whole_fp16:
        draft.set("autocast_dtype", dtype, source)


def _read_adapters(draft: RecipeDraft, keys: Keys) -> None:
    if not (adapter := keys["adapter"]).is_on:
        return
    if adapter.word() not in ("lora", "qlora"):
        if get_close_matches(adapter.word(), ("lora", "qlora"), cutoff=0.85):  # A slip, and not a plugin's adapter.
            adapter.choice("lora qlora", "lora")
        draft.refuse(f"the adapter {adapter.word()!r} ({adapter.source})")
    if not keys["lora_r"].is_on:
        raise InputError(adapter.label, adapter.value, "has no rank", "Add lora_r.")
    draft.copy("lora_rank", keys["lora_r"])
    draft.copy("lora_dropout", keys["lora_dropout"], 0)
    if keys["lora_target_linear"].flag():
        draft.set("lora_targets", "all-linear", keys["lora_target_linear"])
    else:
        models.read_targets(draft, keys["lora_target_modules"])
    draft.copy("modules_to_save", keys["lora_modules_to_save"])
    if adapter.word() == "qlora" and keys["load_in_4bit"].flag():
        options = Keys.from_entry(keys["bnb_config_kwargs"])
        is_double = options["bnb_4bit_use_double_quant"].flag(True)
        draft.set("quantization", "nf4-dq" if is_double else "nf4", keys["load_in_4bit"])
        draft.leave_out_rest(options, "bnb_4bit_quant_* llm_int8_threshold", {})
    elif adapter.word() == "lora" and keys["load_in_8bit"].flag():
        draft.set("quantization", "int8", keys["load_in_8bit"])
    if "quantization" in draft.values:
        draft.set("kbit_upcast", False, "axolotl, which casts them back")


def _read_kernels(draft: RecipeDraft, keys: Keys) -> None:
    for attention, names in _OLDER_ATTENTION.items():
        for entry in (keys[name] for name in names.split()):
            if entry.flag():
                draft.set("attention", attention, entry)
    trainer.read_attention(draft, keys["attn_implementation"])
    if keys["sample_packing"].flag() and draft.values.get("attention") != "flash":
        draft.leave_out("the mask of sample_packing without flash attention", ADDS)
    liger, cut = keys["liger_fused_linear_cross_entropy"], keys["cut_cross_entropy"]
    is_cut = cut.flag(True) and _has_plugin(keys, "cut_cross_entropy")
    is_fused, chunked = liger.flag() and _has_plugin(keys, "liger"), keys["chunked_cross_entropy"]
    if "objective" in draft.values:  # Its loss is its own, and asks the model for logits.
        is_cut = is_fused = False
    elif is_cut:
        trainer.set_loss(draft, "fused", cut or keys["plugins"])
    elif is_fused:
        trainer.use_liger(draft, liger, "loss", "fused")
    elif chunked.flag():
        trainer.set_loss(draft, "chunked", chunked)
    layers = [entry for names in _LIGERS_LAYERS if (entry := keys[names]).flag()]
    if len(layers) == len(_LIGERS_LAYERS) and (is_cut or is_fused) and _has_plugin(keys, "liger"):
        trainer.use_liger(draft, layers[0])
    else:
        for entry in layers:
            draft.leave_out(entry, SAVES_ACTIVATIONS)
    for plugin in _plugins(keys):
        if not any(f".{name}." in plugin for name in ("liger", "cut_cross_entropy", "swanlab")):
            draft.leave_out(f"the plugin {plugin.rpartition('.')[2]}", EITHER)


def _plugins(keys: Keys) -> list[str]:
    listed = keys["plugins"].value or []
    return [str(plugin) for plugin in (listed if isinstance(listed, list) else [listed])]


def _has_plugin(keys: Keys, name: str) -> bool:
    return any(f".{name}." in plugin for plugin in _plugins(keys))


def _read_sharding(draft: RecipeDraft, keys: Keys) -> None:
    fsdp, settings, version = keys["fsdp"], keys["fsdp_config"], keys["fsdp_version"]
    if fsdp.is_on or settings.is_on:
        read_fsdp(draft, fsdp if fsdp.is_on else settings, Keys.from_entry(settings), version.choice("1 2", "2"))
    if (deepspeed := keys["deepspeed"]).is_on:
        read_deepspeed(draft, deepspeed)
    for name, effect in _PARALLEL.items():
        if keys[name].count(1) > 1:
            draft.leave_out(keys[name], effect)


def _read_task(draft: RecipeDraft, keys: Keys) -> None:
    method, reward, process = keys["rl"], keys["reward_model"], keys["process_reward_model"]
    if method.is_on:
        trainer.train_on_pairs(draft, method.word(), method)
    elif reward.flag():
        trainer.train_on_pairs(draft, "reward", reward)
    elif process.flag():
        draft.set("head", "classification", process)
