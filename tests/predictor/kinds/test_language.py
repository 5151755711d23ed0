"""Losses, objectives, modules to save and images."""

import pytest

from cumulus.errors import InputError
from cumulus_predictor import Workload
from cumulus_predictor.estimation import footprints
from cumulus_predictor.plan import Plan

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "vocab_size": 64000, "tie_word_embeddings": True, **SIZES}
TABLE_BYTES = 2 * 64000 * 512
TEXT = {**SIZES, "vocab_size": 1000, "num_key_value_heads": 4}
QWEN = {
    "model_type": "qwen3_vl",
    "image_token_id": 7,
    "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
    "vision_config": {"depth": 2, "hidden_size": 256, "num_heads": 4, "out_hidden_size": 512},
}


def plan(**values):
    usual = {"config": LLAMA, "batch_size": 2, "sequence_length": 1024, "weights_dtype": "bf16"}
    return Plan(Workload(**usual | values))


def peaks(*jobs, **options):
    return [getattr(result, "peak", result) for result in footprints([plan(**job) for job in jobs], **options)]


def test_fused_and_tiled_losses_never_hold_the_whole_logits():
    standard, *others = peaks({}, {"loss": "fused"}, {"loss": "tiled"}, {"liger": True})
    logits_in_fp32 = 4 * 2 * 1024 * 64000
    assert all(other.size_bytes < standard.size_bytes - 2 * logits_in_fp32 for other in others)


def test_dpo_doubles_the_batch_and_holds_a_reference_unless_it_has_adapters_or_scores():
    dpo, sft = {"objective": "dpo"}, {"batch_size": 4, "trainer": "transformers", "gradient_checkpointing": True}
    whole, adapted, cached, doubled = peaks(
        dpo, dpo | {"lora_rank": 1}, dpo | {"reference_model": "cached", "gradient_checkpointing": True}, sft
    )
    assert cached == doubled
    assert whole.breakdown["weights"] == 2 * cached.breakdown["weights"]
    assert adapted.breakdown["weights"] == pytest.approx(cached.breakdown["weights"], rel=0.001)


def test_each_module_to_save_is_a_trained_copy_even_where_the_two_are_tied():
    plain, saved = peaks({"lora_rank": 8}, {"lora_rank": 8, "modules_to_save": "embed_tokens,lm_head"})
    assert saved.breakdown["weights"] - plain.breakdown["weights"] == 2 * TABLE_BYTES
    assert saved.breakdown["optimizer state"] - plain.breakdown["optimizer state"] == 4 * TABLE_BYTES


def test_a_sweep_of_a_fused_loss_has_the_formulas_bytes():
    jobs = [{"loss": "tiled", "batch_size": size, "objective": "dpo", "lora_rank": 4} for size in (1, 16)]
    quick, full = ([peak.size_bytes for peak in peaks(*jobs, quick=flag)] for flag in (True, False))
    assert quick == pytest.approx(full, rel=1e-3)


def test_the_trace_agrees_on_these_and_feeds_a_vision_tower():
    jobs = [
        {"loss": "fused", "lora_rank": 8, "modules_to_save": "embed_tokens,lm_head"},
        {"loss": "tiled", "objective": "dpo"},
        {"sharding": "fsdp2", "gpu_count": 4, "gradient_accumulation": 2, "sequence_length": 16},
    ]
    pictures = [{"config": QWEN, "image_size": size} for size in (None, 256, 512, 2048)]

    *traced, text, small, large, too_large = peaks(*jobs, *pictures, trace=True)

    assert [peak.size_bytes for peak in traced] == pytest.approx([peak.size_bytes for peak in peaks(*jobs)], rel=0.03)
    assert text.size_bytes < small.size_bytes < large.size_bytes
    assert "leaves no room for 1 image(s) of 4,096 tokens" in str(too_large)


@pytest.mark.parametrize("values", [{"objective": "dpo"}, {"liger": True}, {"loss": "fused"}, {"images": 1}])
def test_a_setting_that_would_do_nothing_for_a_model_is_refused(values):
    with pytest.raises(InputError, match=next(iter(values))):
        Plan(Workload(model="bert-base", **values))
