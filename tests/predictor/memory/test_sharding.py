import pytest

from cumulus.errors import InputError
from cumulus_predictor import Workload
from cumulus_predictor.estimation import footprints
from cumulus_predictor.plan import Plan

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12, "num_attention_heads": 16}
CONFIG = {"model_type": "llama", "vocab_size": 8000, "dtype": "bfloat16", **SIZES}
PARAMETERS = 12 * (4 * 2048**2 + 3 * 2048 * 5632) + 2 * 8000 * 2048


def plan(**values):
    usual = {"config": CONFIG, "gpu_count": 16, "sequence_length": 16, "weights_dtype": "bf16"}
    return Plan(Workload(**usual | values))


def peak(**values):
    (result,) = footprints([plan(**values)])
    return result.peak


@pytest.mark.parametrize("sharding", ["fsdp", "fsdp2"])
def test_trainers_keep_whole_gradients_while_they_accumulate(sharding):
    plain, *trainers = (
        peak(sharding=sharding, gradient_accumulation=4, trainer=name).breakdown["gradients"]
        for name in ("plain", "transformers", "lightning")
    )
    assert plain < PARAMETERS / 2
    assert min(trainers) >= 0.99 * 2 * PARAMETERS
    assert "taken to be transformers" in plan(sharding=sharding, gradient_accumulation=4).notes[0]


@pytest.mark.parametrize(("trainer", "itemsize"), [("plain", 2), ("transformers", 4)])
def test_accelerate_casts_16_bit_shards_up_in_mixed_precision(trainer, itemsize):
    breakdown = peak(sharding="fsdp", autocast_dtype="bf16", trainer=trainer).breakdown
    assert breakdown["weights"] == pytest.approx(itemsize * PARAMETERS / 16, rel=0.01)
    assert breakdown["optimizer state"] == pytest.approx(2 * itemsize * PARAMETERS / 16, rel=0.01)


@pytest.mark.parametrize(
    ("sharding", "offload", "left"),
    [
        ("fsdp", "parameters", set()),
        ("fsdp2", "parameters", set()),
        ("zero2", "optimizer", {"weights"}),
        ("zero3", "optimizer", {"weights"}),
        ("zero3", "parameters", set()),
    ],
)
def test_offloading_takes_the_optimizer_and_then_the_weights_away(sharding, offload, left):
    breakdown = peak(sharding=sharding, offload=offload).breakdown
    assert {kind for kind in ("weights", "optimizer state") if breakdown.get(kind)} == left


def test_offloading_needs_a_sharding_that_has_it():
    with pytest.raises(InputError, match=r"does not exist with sharding fsdp\. Set sharding to one of: zero1"):
        plan(sharding="fsdp", offload="optimizer")


def test_zero_3_allocates_its_whole_bucket_and_keeps_only_the_layers_within_reach():
    deep = {"config": CONFIG | {"num_hidden_layers": 40}, "sharding": "zero3", "gpu_count": 64}
    usual, small = (peak(**deep, zero_bucket_size=size).breakdown["communication buffers"] for size in (None, 1))
    assert usual - small == pytest.approx(2 * 500_000_000)
    assert 2 * 500_000_000 < small < 2 * 700_000_000
