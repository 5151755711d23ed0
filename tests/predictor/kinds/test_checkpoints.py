"""What a checkpoint's own config says about its weights."""

import json
import os
import subprocess
import sys

import pytest

from cumulus.errors import InputError
from cumulus_predictor import Workload
from cumulus_predictor.estimation import footprints
from cumulus_predictor.plan import Plan

SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 8}
LLAMA = {"model_type": "llama", "vocab_size": 1000, "dtype": "bfloat16", **SIZES}
ATTENTION, MLP, TABLES = 4 * 1024 * 1024, 3 * 1024 * 2048, 2 * 1000 * 1024
LINEAR = 2 * (ATTENTION + MLP)
W4A16 = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 128}}


def plan(quantization_config, config=LLAMA, **values):
    values = {"mode": "inference", "sequence_length": 8, "gpu": "h100", **values}
    return Plan(Workload(config={**config, "quantization_config": quantization_config}, **values))


def weights(*plans):
    return [result.peak.breakdown["weights"] for result in footprints(plans)]


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head"]}, 4.125),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "compressed-tensors", "config_groups": {"group_0": W4A16}}, 4.156),
    ],
)
def test_a_quantised_checkpoint_is_counted_packed(config, bits):
    packed = plan(config)
    assert weights(packed) == [pytest.approx(LINEAR * bits / 8 + 2 * TABLES, rel=0.005)]
    assert "quantization" in packed.assumed


@pytest.mark.parametrize(
    ("config", "values", "words"),
    [
        ({"quant_method": "aqlm"}, {}, "(aqlm) is not understood"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*mlp.*": {}}}, {}, "(gptq) is not understood"),
        ({"quant_method": "fp8"}, {"gpu": "a100"}, "below compute capability 8.9"),
        ({"quant_method": "mxfp4"}, {}, "this model has none"),
        ({"quant_method": "mxfp4"}, {"mode": "training", "lora_rank": 1}, "must be unpacked for this training"),
    ],
)
def test_weights_that_may_not_stay_packed_are_counted_whole_with_a_note(config, values, words):
    unpacked = plan(config, **values)
    assert weights(unpacked) == [pytest.approx(2 * (LINEAR + TABLES), rel=0.005)]
    assert words in " ".join(unpacked.notes)


def test_a_packed_checkpoint_cannot_be_trained_whole():
    with pytest.raises(InputError, match="Add a lora_rank"):
        plan({"quant_method": "awq"}, mode="training")


def test_spared_layers_stay_whole_and_a_mixtures_experts_are_packed():
    mixture = {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 8}
    spared, by_formula, by_trace = weights(
        plan({"load_in_4bit": True, "llm_int8_skip_modules": ["language_model.model.layers.1.mlp"]}),
        plan({"quant_method": "mxfp4"}, LLAMA | mixture),
        plan({"quant_method": "mxfp4"}, LLAMA | mixture | {"model_type": "gpt_oss", "head_dim": 128}),
    )
    assert spared == pytest.approx((LINEAR - MLP) * 4.5 / 8 + 2 * (MLP + TABLES), rel=0.005)
    assert [by_formula, by_trace] == pytest.approx([8 * MLP * 4.25 / 8 + 2 * (2 * ATTENTION + TABLES)] * 2, rel=0.005)


def test_the_type_and_the_length_may_be_given_only_for_the_text():
    text = {**LLAMA, "model_type": "qwen3_vl_text", "max_position_embeddings": 512}
    assumed = Plan(Workload(config={"model_type": "qwen3_vl", "text_config": text})).assumed
    assert (assumed["weights_dtype"], assumed["sequence_length"]) == ("bf16", 512)


def test_a_cached_pipeline_is_read_offline_and_a_missing_part_is_named(tmp_path):
    index = {"unet": ["diffusers", "UNet2DConditionModel"], "text_encoder": [None, None]}
    for name, parts in (("whole", index), ("partial", index | {"vae": ["diffusers", "AutoencoderKL"]})):
        repository = tmp_path / f"models--lab--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text("a" * 40)
        (snapshot := repository / "snapshots" / ("a" * 40)).joinpath("unet").mkdir(parents=True)
        (snapshot / "model_index.json").write_text(json.dumps(parts))
        (snapshot / "unet" / "config.json").write_text("{}")
    code = "from cumulus_predictor.catalogue.models import find_model as find\n"
    code += "print(find('lab/whole').architecture)\nfind('lab/partial')"
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}

    result = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True, check=False)

    assert result.stdout == "UNet2DConditionModel\n"
    assert "is in the cache without its vae/config.json" in result.stderr
