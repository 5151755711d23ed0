import random
from dataclasses import replace
from itertools import groupby

import pytest

from cumulus_predictor import estimate, formula
from cumulus_predictor.estimation import floor
from cumulus_predictor.formula import passes, tape
from cumulus_predictor.plan import Plan

DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_single_layers")


def deepened(config, generator):
    if not isinstance(config, dict):
        return config
    deep = {key: generator.randint(6, 9) if key in DEPTHS else deepened(it, generator) for key, it in config.items()}
    return deep | {"transformer_layers_per_block": [7, 1]} if "transformer_layers_per_block" in deep else deep


def varied(workload, generator):
    choose = generator.choice
    return replace(
        workload,
        config=deepened(workload.config, generator),
        mode=choose(["training", "training", "training", "inference"]),
        keeps_outputs=not workload.drops_outputs and choose([True, False]),
        late_zero_grad=choose([True, False]),
        variable_length=choose([True, False]),
        transformers_version=choose([None, "4.40", "4.48"]),
        gpu_count=2,
        sharding=choose(["none", "fsdp"]),
    )


def with_frees_in_order(timeline):
    """Blocks that are freed one after another merge into the same cache, whichever goes first."""
    runs = groupby(timeline.events, key=lambda event: event < 0)
    return replace(timeline, events=[event for frees, run in runs for event in (sorted(run) if frees else run)])


def test_skipping_blocks_gives_the_timeline_of_running_them_all(random_workloads, monkeypatch):
    generator = random.Random(4)
    plans = [Plan(varied(workload, generator)) for _, workload in random_workloads(generator, 2)]
    expanded = [with_frees_in_order(formula.timeline(plan)) for plan in plans]
    monkeypatch.setattr(tape.Tape, "stack", lambda _, depth: range(depth))
    monkeypatch.setattr(formula, "pass_of", passes.record_pass)
    for plan, timeline in zip(plans, expanded, strict=True):
        same = timeline == with_frees_in_order(formula.timeline(plan))
        assert same, plan.workload


def test_a_kept_pass_serves_only_the_jobs_that_would_record_the_same(random_workloads, monkeypatch):
    loops = [{}, {"optimizer": "sgd", "gradient_accumulation": 3}, {"keeps_gradients": True, "ema": True}]
    others = [{"batch_size": 3}, {"gradient_checkpointing": True}, {"trainer": "lightning"}]
    jobs = [replace(job, **it) for _, job in random_workloads(random.Random(5), 1)[::3] for it in loops + others]
    kept = [formula.timeline(Plan(job)) for job in jobs]
    monkeypatch.setattr(formula, "pass_of", passes.record_pass)
    assert [job for job, timeline in zip(jobs, kept, strict=True) if timeline != formula.timeline(Plan(job))] == []


def test_a_floor_has_the_estimates_tensors_and_is_never_above_it(random_workloads):
    generator = random.Random(6)
    for _, workload in random_workloads(generator, 1):
        job = varied(workload, generator)
        least, full = floor(job), estimate(job)
        assert least.allocated_bytes == pytest.approx(full.allocated_bytes, rel=0.01), job
        assert least.minimum_bytes <= full.minimum_bytes, job
        assert least.required_bytes <= full.required_bytes, job
