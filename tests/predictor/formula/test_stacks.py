import random
from dataclasses import replace
from itertools import groupby

from cumulus_predictor import formula
from cumulus_predictor.formula import tape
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
    for plan, timeline in zip(plans, expanded, strict=True):
        same = timeline == with_frees_in_order(formula.timeline(plan))
        assert same, plan.workload
