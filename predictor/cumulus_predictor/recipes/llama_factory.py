"""LLaMA-Factory's YAML. The keys and their defaults follow the source of LLaMA-Factory 0.9.5."""

from cumulus.errors import CumulusError
from cumulus_predictor.recipes import launcher, models, trainer
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS, ADDS_MUCH, EITHER, SAVES_ACTIVATIONS, SAVES_STATE, SAVES_WEIGHTS
from cumulus_predictor.recipes.keys import Keys

OWN_KEYS = ("stage", "finetuning_type", "template", "cutoff_len", "dataset", "lora_rank", "lora_target", "flash_attn")

_HARMLESS = """
    template dataset eval_dataset dataset_dir media_dir train_on_prompt mask_history streaming buffer_size mix_strategy
    interleave_probs overwrite_cache preprocessing_* max_samples val_size eval_on_each_dataset tool_format
    default_system enable_thinking preserve_thinking tokenized_path data_shared_file_system ignore_pad_token_for_loss
    cache_dir use_fast_tokenizer resize_vocab *_tokens *_hub_token rope_scaling use_reentrant_gc train_from_scratch
    plot_loss print_param_status disable_shuffling early_stopping_steps include_effective_tokens_per_second use_swanlab
    swanlab_* lora_rank lora_target lora_dropout loraplus_* use_rslora pissa_* create_new_adapter pref_beta pref_ftx
    pref_loss dpo_label_smoothing kto_* simpo_gamma quantization_method quantization_type double_quantization
    moe_aux_loss_coef galore_* apollo_* badam_* freeze_trainable_* freeze_extra_modules image_* video_* audio_*
    freeze_vision_tower freeze_multi_modal_projector gradient_checkpointing accelerator_config
"""
_EFFECTS = {
    SAVES_ACTIVATIONS: f"{trainer.EFFECTS[SAVES_ACTIVATIONS]} use_unsloth use_unsloth_gc",
    SAVES_STATE: "use_galore use_apollo use_badam use_adam_mini use_llama_pro freeze_language_model",
    ADDS: f"{trainer.EFFECTS[ADDS]} upcast_* adapter_name_or_path compute_accuracy use_*_loss",
    ADDS_MUCH: "ref_model",
    EITHER: f"{trainer.EFFECTS[EITHER]} use_muon shift_attn mixture_of_depths",
}
_OTHER_USES = ("export_dir", "infer_backend", "do_predict", "do_eval", "task")
_OTHER_ENGINES = ("use_kt", "use_mca", "use_hyper_parallel")
_ATTENTION = {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash", "fa3": "flash"}


def read(draft: RecipeDraft, keys: Keys, flags: Keys, *, is_accelerate: bool) -> None:
    if not keys["do_train"].flag(default=not any(name in keys for name in _OTHER_USES)):
        raise CumulusError("The config trains nothing. Set do_train, or give its model with --mode inference.")
    stage = keys["stage"].choice("pt sft rm ppo dpo kto", "sft")
    if stage == "ppo":
        draft.refuse(f"ppo ({keys['stage'].source})")
    for engine in (keys[name] for name in _OTHER_ENGINES):
        if engine.flag():
            draft.refuse(engine.source)
    stored = models.read_model(draft, keys["model_name_or_path"])
    launcher.read_flags(draft, flags, is_accelerate=is_accelerate)
    trainer.read_arguments(draft, keys)
    draft.copy("sequence_length", keys["cutoff_len"], 2048)
    neat, packing = keys["neat_packing"], keys["packing"]
    draft.set("variable_length", not (neat.flag() or packing.flag(stage == "pt")), neat if neat.flag() else packing)
    disabling = keys["disable_gradient_checkpointing"]
    draft.set("gradient_checkpointing", not disabling.flag() or keys["gradient_checkpointing"].flag(), disabling)
    if attention := _ATTENTION.get(keys["flash_attn"].choice("auto disabled sdpa fa2 fa3", "auto")):
        draft.set("attention", attention, keys["flash_attn"])
    trainer.read_autocast(draft, keys)
    _read_weights(draft, keys, stored)
    launcher.read_sharding(draft, keys)
    _read_stage(draft, keys, stage)
    draft.leave_out_rest(keys, f"{trainer.HARMLESS} {_HARMLESS}", _EFFECTS)


def _read_weights(draft: RecipeDraft, keys: Keys, stored: str) -> None:
    """It loads them as they are stored, and casts those that it trains to fp32."""
    method, pure = keys["finetuning_type"], keys["pure_bf16"]
    name = method.choice("lora oft freeze full", "lora")
    if name == "oft":
        draft.refuse(f"oft ({method.source})")
    if name == "lora" or pure.flag():
        draft.set("weights_dtype", stored, "the model's config")
    else:
        draft.set("weights_dtype", "fp32", method)
    if name == "freeze":
        draft.leave_out(method, SAVES_WEIGHTS)
    if name == "lora":
        draft.copy("lora_rank", keys["lora_rank"], 8)
        draft.copy("lora_dropout", keys["lora_dropout"], 0)
        models.read_targets(draft, keys["lora_target"], "all")
        draft.copy("modules_to_save", keys["additional_target"])
    if not (bits := keys["quantization_bit"]).is_on:
        return
    four = "nf4-dq" if keys["double_quantization"].flag(True) else "nf4"
    is_usual = keys["quantization_method"].word("bnb") in ("bnb", "bitsandbytes")
    count = int(bits.choice("4 8" if is_usual else "1 2 3 4 5 6 8", "4"))
    draft.set("quantization", four if count <= 4 else "int8", bits)
    draft.set("kbit_upcast", False, "LLaMA-Factory, which leaves them as they are")
    if not is_usual:
        draft.leave_out(keys["quantization_method"], EITHER)


def _read_stage(draft: RecipeDraft, keys: Keys, stage: str) -> None:
    liger = keys["enable_liger_kernel use_liger_kernel"]
    if stage in ("pt", "sft"):
        if liger.flag():
            trainer.use_liger(draft, liger)
        return
    trainer.train_on_pairs(draft, {"rm": "reward", "dpo": keys["pref_loss"].word()}.get(stage, stage), keys["stage"])
    if liger.flag():  # These stages need the logits, and so get only some of its kernels.
        draft.leave_out(liger, SAVES_ACTIVATIONS)
