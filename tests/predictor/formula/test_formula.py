import random
import statistics
from dataclasses import replace

import pytest

from cumulus.errors import InputError
from cumulus.units import GIB, MIB
from cumulus_predictor import Workload, estimate
from cumulus_predictor.catalogue.models import catalogue_entries
from cumulus_predictor.estimation import estimate_all

GPT2_PARAMETERS = 124_439_808


def gpt2(**values):
    return estimate(Workload.from_dict({"model": "gpt2", "batch_size": 1, "sequence_length": 16, **values}))


def test_the_catalogued_transformers_have_their_published_number_of_parameters():
    entries = [entry for entry in catalogue_entries() if "sizes" in entry]
    workloads = [
        Workload(model=entry["names"][0], mode="inference", weights_dtype="fp32", sequence_length=8)
        for entry in entries
    ]
    for entry, result in zip(entries, estimate_all(workloads, quick=True), strict=True):
        assert result.breakdown["weights"] / 4 == pytest.approx(entry["parameters"], rel=0.01), entry["names"][0]


@pytest.mark.parametrize(
    ("settings", "bytes_per_parameter"),
    [
        ({"optimizer": "adamw"}, 8),
        ({"optimizer": "adamw", "precision": "bf16-true"}, 4),
        ({"optimizer": "adamw", "precision": "16-mixed"}, 8),
        ({"optimizer": "adamw-8bit"}, 2),
        ({"optimizer": "lion"}, 4),
        ({"optimizer": "sgd-momentum"}, 4),
        ({"optimizer": "adafactor"}, 0),
        ({"optimizer": "paged-adamw"}, 0),
        ({"gpu_count": 4, "sharding": "ddp"}, 8),
        ({"gpu_count": 4, "sharding": "zero1"}, 2),
        ({"gpu_count": 4, "sharding": "fsdp"}, 2),
        ({"gpu_count": 4, "sharding": "fsdp", "precision": "bf16-mixed"}, 2),
        ({"gpu_count": 4, "sharding": "zero2", "precision": "bf16-true"}, 3),
    ],
)
def test_optimizer_state(settings, bytes_per_parameter):
    state = gpt2(**settings).breakdown.get("optimizer state", 0)
    assert state / GPT2_PARAMETERS == pytest.approx(bytes_per_parameter, abs=0.05)


def test_a_trainer_keeps_the_embeddings_8_bit_state_in_32_bits_and_fuses_adamw_on_a_new_torch():
    plain, trainer = (gpt2(optimizer="adamw-8bit", drops_outputs=flag).breakdown for flag in (False, True))
    assert trainer["optimizer state"] - plain["optimizer state"] == pytest.approx(6 * 50257 * 768, rel=0.01)
    assumed = [gpt2(attention="flash", torch_version=release).assumed for release in ("2.7", "2.8", None)]
    assert [values["optimizer_implementation"] for values in assumed] == ["foreach", "fused", "foreach"]


def test_t5s_last_feed_forward_layers_stay_in_fp32():
    fp16, bf16 = (estimate(Workload(model="t5-small", weights_dtype=name)).breakdown for name in ("fp16", "bf16"))
    assert fp16["weights"] - bf16["weights"] == 2 * 12 * 512 * 2048


def test_a_sweeps_cache_is_near_the_replayed_one(random_workloads):
    workloads = [workload for _, workload in random_workloads(random.Random(5), 1)]
    pairs = zip(estimate_all(workloads, quick=True), estimate_all(workloads), strict=True)
    assert statistics.median(abs(quick.device_bytes / full.device_bytes - 1) for quick, full in pairs) < 0.04


def test_paged_state_is_on_the_device_but_outside_the_allocator():
    result = gpt2(optimizer="paged-adamw")
    assert result.device_bytes - result.reserved_bytes > 8 * GPT2_PARAMETERS


def test_each_stage_of_sharding_saves_more():
    job = Workload(model="llama-3.2-1b", batch_size=1, sequence_length=128, gpu_count=8, weights_dtype="fp32")
    sizes = [estimate(replace(job, sharding=name)).allocated_bytes for name in ("ddp", "zero1", "zero2", "zero3")]
    assert sizes == sorted(set(sizes), reverse=True)


def test_mixed_precision_fsdp_keeps_no_whole_copy_of_the_model():
    job = Workload.from_dict({"model": "llama-2-7b", "precision": "bf16-mixed", "gpu_count": 64, "sharding": "fsdp"})
    assert estimate(replace(job, sequence_length=16)).allocated_bytes < 5 * GIB


def test_inference_holds_a_kv_cache_and_nothing_for_training():
    result = estimate(Workload(model="llama-3.1-8b", mode="inference", batch_size=4, sequence_length=8192))
    assert result.breakdown["KV cache"] == 2 * 32 * 4 * 8192 * 8 * 128 * 2
    assert not {"gradients", "optimizer state"} & result.breakdown.keys()


def test_lightnings_late_zero_grad_keeps_gradients_through_the_forward_pass():
    job = Workload(model="gpt2", head="classification", batch_size=16, sequence_length=1024)
    extra = estimate(replace(job, late_zero_grad=True)).allocated_bytes - estimate(job).allocated_bytes
    assert 100 * MIB < extra <= 4 * GPT2_PARAMETERS


def test_memory_never_falls_as_the_batch_or_the_length_grows(random_workloads):
    for family, workload in random_workloads(random.Random(1), 1):
        axis = "image_size" if family == "vit" or workload.image_size else "sequence_length"
        for name, values in (("batch_size", (1, 2, 5)), (axis, (128, 192, 512))):
            results = estimate_all([replace(workload, **{name: value}) for value in values])
            sizes = [result.allocated_bytes for result in results]
            assert sizes == sorted(sizes), workload


def test_the_figures_of_an_estimate_are_in_order_and_add_up(random_workloads):
    generator = random.Random(2)
    for _, workload in random_workloads(generator, 2):
        sharding = generator.choice(["none", "ddp", "fsdp", "zero2"])
        result = estimate(replace(workload, gpu_count=2, sharding=sharding, gpu=generator.choice(["t4", "h100"])))
        assert 0 < result.allocated_bytes <= result.reserved_bytes < result.device_bytes < result.required_bytes
        assert result.allocated_bytes <= result.minimum_bytes <= result.device_bytes
        assert sum(result.breakdown.values()) == result.device_bytes


def test_a_sweep_has_the_formulas_allocated_bytes(random_workloads):
    generator = random.Random(3)
    workloads = [
        replace(workload, batch_size=batch, sequence_length=length, gpu_count=2, sharding=sharding)
        for _, workload in random_workloads(generator, 1)
        for sharding in [generator.choice(["none", "fsdp"])]
        for batch, length in ((1, 64), (2, 320), (7, 4160))
    ]
    for quick, full in zip(estimate_all(workloads, quick=True), estimate_all(workloads), strict=True):
        assert (quick.method, full.method) == ("sweep", "formula")
        assert quick.allocated_bytes == pytest.approx(full.allocated_bytes, rel=1e-3)


def test_only_a_large_table_is_swept():
    workloads = [Workload(model="distilgpt2", batch_size=size) for size in range(1, 602)]
    assert {result.method for result in estimate_all(workloads)} == {"sweep"}
    assert {result.method for result in estimate_all(workloads[:2] * 400)} == {"formula"}


def test_an_assumed_value_is_shown_and_widens_the_bound():
    assumed, given = gpt2(batch_size=None), gpt2()
    assert assumed.assumed["batch_size"] == 1
    assert "batch_size" not in given.assumed
    assert assumed.device_bytes == given.device_bytes
    assert assumed.required_bytes > given.required_bytes


def test_a_card_between_the_minimum_and_the_bound_is_tight():
    result = gpt2()
    sizes = (result.minimum_bytes - 1, result.minimum_bytes, result.required_bytes, 80 * GIB)
    assert [result.verdict(size) for size in sizes] == ["too small", "tight", "fits", "fits"]


def test_what_only_a_rehearsal_can_know_gets_its_command():
    command = "`cumulus rehearse --gpu h100 --gpu-count 2 -- torchrun --nproc-per-node 2 train.py`"
    assert command in " ".join(gpt2(torch_compile=True, gpu="h100", gpu_count=2).notes)
    with pytest.raises(InputError, match=command):
        gpt2(objective="grpo", gpu="h100", gpu_count=2)
