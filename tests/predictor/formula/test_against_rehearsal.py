"""The formula against the real libraries on the stand-in GPU. Both are predictions: nothing here is measured."""

import json
import random
import re
from pathlib import Path

import pytest

from cumulus_predictor import Workload, rehearse
from cumulus_predictor.estimation import footprints
from cumulus_predictor.plan import Plan

pytestmark = pytest.mark.cuda_build

SCRIPT = Path(__file__).with_name("scripts") / "real_jobs.py"
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 3, "num_attention_heads": 8}
# With smaller shards, the allocator's rounding would be most of the error.
DECODER = SIZES | {"hidden_size": 2048, "vocab_size": 16000, "num_key_value_heads": 4, "head_dim": 128}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER | {"tie_word_embeddings": True},
    "gpt_bigcode": {"n_embd": 1024, "n_layer": 3, "n_head": 8, "vocab_size": 8000},
    "bert": SIZES | {"vocab_size": 8000},
    "t5": {
        "d_model": 512,
        "d_ff": 2048,
        "num_layers": 3,
        "num_heads": 8,
        "vocab_size": 8000,
        "decoder_start_token_id": 0,
    },
}
UNET = {
    "_class_name": "UNet2DConditionModel",
    "block_out_channels": [256, 512],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "cross_attention_dim": 256,
    "sample_size": 16,
}
LORA = {"lora_rank": 16, "lora_targets": ["all-linear"], "adapter_dtype": "fp32"}
ACCUMULATING = {"gradient_accumulation": 2}
UPCAST = {"weights_dtype": "bf16", "autocast_dtype": "bf16"}

# Model, trainer, sharding, and what is fixed. The seed draws the rest.
CASES = [
    ("bert", "plain", "ddp", {}),
    ("unet", "plain", None, {"image_size": 128, "sequence_length": 77, "gradient_checkpointing": False}),
    ("t5", "lightning", None, {}),
    ("llama", "lightning", "fsdp", ACCUMULATING),
    ("llama", "plain", "fsdp", {"offload": "parameters"}),
    ("qwen3", "plain", "fsdp2", ACCUMULATING),
    ("qwen3", "transformers", "fsdp", ACCUMULATING | UPCAST),
    ("llama", "transformers", "fsdp2", ACCUMULATING | UPCAST),
    ("gpt_bigcode", "transformers", "fsdp", LORA | UPCAST),
    ("llama", "transformers", "zero2", UPCAST | {"zero_bucket_size": 2**20}),
    ("llama", "transformers", None, LORA | {"liger": True, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ("llama", "transformers", None, {"objective": "dpo", "loss": "tiled"}),
]


def drawn(generator, family, trainer, sharding, fixed):
    choose = generator.choice
    weights, autocast = choose([("fp32", "bf16"), ("bf16", "none")])
    return {
        "config": UNET if family == "unet" else {"model_type": family, **CONFIGS[family]},
        "head": {"unet": None, "bert": "masked-lm", "t5": "seq2seq"}.get(family, "causal-lm"),
        "trainer": trainer,
        "sharding": sharding,
        "gpu_count": choose([2, 4, 8]) if sharding else 1,
        "batch_size": choose([1, 2, 4]),
        "sequence_length": choose([256, 512]),
        "weights_dtype": weights,
        "autocast_dtype": autocast,
        "optimizer_implementation": choose(["fused", "foreach"]),
        "gradient_checkpointing": choose([True, False]),
        **fixed,
    }


@pytest.mark.timeout(600)
def test_the_formula_is_within_three_percent_of_rehearsed_allocated_bytes(tmp_path, capfd):
    generator = random.Random(0)
    jobs = [drawn(generator, *case) for case in CASES]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}

    rehearse(["python", SCRIPT, "jobs.json"], cwd=tmp_path, env=offline, gpu_count=8, steps=100, show_output=True)

    output = capfd.readouterr().err
    rehearsed = {int(number): int(size) for number, size in re.findall(r"^allocated (\d+) (\d+)", output, re.MULTILINE)}
    assert len(rehearsed) == len(jobs), output
    computed = footprints([Plan(Workload(**job)) for job in jobs])
    assert {result.method for result in computed} == {"formula"}
    errors = [result.allocated_bytes / rehearsed[number] - 1 for number, result in enumerate(computed)]
    assert [(f"{error:+.1%}", job) for error, job in zip(errors, jobs, strict=True) if abs(error) > 0.03] == []
