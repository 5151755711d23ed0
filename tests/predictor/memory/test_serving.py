import pytest

from cumulus.errors import InputError
from cumulus.units import GIB
from cumulus_predictor import Workload, estimate
from cumulus_predictor.estimation import estimate_all
from cumulus_predictor.plan import Plan

LLAMA_70B_BYTES = 2 * 70_553_706_496
SIZES = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 1000}
LINEAR_LAYERS = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    **{f"linear_num_{side}_heads": 2 for side in ("key", "value")},
    **{f"linear_{side}_head_dim": 64 for side in ("key", "value")},
}


def served(**values):
    return Workload(**{"mode": "serving", "batch_size": 32, "sequence_length": 8192, **values})


def test_a_70b_model_and_its_cache_are_split_over_four_gpus():
    result = estimate(served(model="llama-3.1-70b", gpu_count=4, gpu="h100"))

    assert result.breakdown["weights"] == pytest.approx(LLAMA_70B_BYTES / 4, rel=0.01)
    assert result.breakdown["KV cache"] == pytest.approx(20 * GIB, rel=0.01)
    assert result.allocated_bytes < LLAMA_70B_BYTES / 4 + 23 * GIB
    assert "--tensor-parallel-size 4 --max-model-len 8192" in result.notes[0]


@pytest.mark.parametrize(
    ("config", "values", "expected"),
    [
        ({"num_key_value_heads": 2}, {"gpu_count": 8}, 4 * 32 * 8192 * 2 * 128 * 2),
        ({}, {"kv_cache_dtype": "fp8", "sequence_length": 65}, 4 * 32 * 128 * 2 * 1024),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, {"gpu_count": 2}, 4 * 32 * 8192 * 576 * 2),
        ({"model_type": "gemma2", "sliding_window": 1024}, {}, 2 * (33 * 8192 + 32 * 1088) * 2 * 1024 * 2),
        (LINEAR_LAYERS, {}, 32 * 8192 * 2 * 1024 * 2 + 3 * 32 * 4 * (2 * 64 * 64 + 384 * 4)),
    ],
    ids=["copied key heads", "fp8 in whole blocks", "compressed", "windows", "recurrent"],
)
def test_the_cache_of_each_kind_of_layer(config, values, expected):
    assert Plan(served(config={"model_type": "llama", **SIZES, **config}, **values)).server.cache_bytes == expected


def test_a_sweep_counts_each_rows_own_requests():
    jobs = [served(model="llama-3.2-1b", batch_size=requests) for requests in (1, 64)]
    quick, full = ([result.allocated_bytes for result in estimate_all(jobs, quick=flag)] for flag in (True, False))
    assert quick == pytest.approx(full, rel=1e-3)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model": "llama-3.1-8b", "gpu_count": 3}, "does not divide the model's 32 heads.*1, 2, 4, 8"),
        ({"model": "llama-3.1-8b", "gpu_count": 2, "sharding": "fsdp"}, "does not apply to serving"),
        ({"model": "sdxl"}, "is for causal language models"),
        ({"config": {"model_type": "jamba", "mamba_d_state": 16, **SIZES}}, "cache is not modelled"),
    ],
)
def test_what_cannot_be_served_is_refused(values, words):
    with pytest.raises(InputError, match=words):
        Plan(served(**values))


def test_inference_on_several_gpus_says_that_each_holds_a_copy():
    assert "set mode to serving" in Plan(Workload(model="gpt2", mode="inference", gpu_count=4)).notes[0]
