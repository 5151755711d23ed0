"""Turns the timeline of one step of a whole model into that of one GPU of a server."""

from dataclasses import replace

from cumulus_predictor.memory.timeline import KV_CACHE, LOGITS, WEIGHTS, Timeline
from cumulus_predictor.plan.serving import Server


def serve(step: Timeline, server: Server, gpu_count: int) -> Timeline:
    """The activations stay whole, though a server splits some of them."""
    sizes = [
        -(-size // gpu_count) if kind == WEIGHTS else size for size, kind in zip(step.sizes, step.kinds, strict=True)
    ]
    loaded = step.phases[1][0]
    timeline = replace(step, events=step.events[:loaded], sizes=sizes, kinds=step.kinds.copy(), visits=[])
    timeline.phases = [(0, "load")]
    if server.copied_bytes:
        timeline.allocate(server.copied_bytes, WEIGHTS)
    timeline.allocate(server.cache_bytes, KV_CACHE)
    timeline.begin("forward")
    timeline.events += step.events[loaded:]
    timeline.pulse(LOGITS, server.sampling_bytes, server.sampling_bytes)  # The logits and their probabilities.
    return timeline
