"""The picture of a rehearsal: live tensors by use, from one allocation to the next."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cumulus.units import GIB
from cumulus_predictor.memory.timeline import Timeline
from cumulus_predictor.result import Estimate

_MOST_POINTS = 4000


def draw(timeline: Timeline, estimate: Estimate, path: Path) -> None:
    events = np.array(timeline.events, dtype=np.int64)
    changes = np.sign(events) * np.array(timeline.sizes)[np.abs(events)] / GIB
    kinds = np.array(timeline.kinds)[np.abs(events)]
    levels = {kind: np.cumsum(changes * (kinds == kind)) for kind in dict.fromkeys(timeline.kinds[1:])}
    # The highest moment of each stretch stands for it, so that no peak is lost.
    total, stretches = np.cumsum(changes), np.array_split(np.arange(len(events)), min(len(events), _MOST_POINTS))
    shown = np.array([stretch[total[stretch].argmax()] for stretch in stretches])
    lasting_first = sorted(levels, key=lambda kind: -levels[kind].mean() / levels[kind].max())

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.stackplot(shown, *(levels[kind][shown] for kind in lasting_first), labels=lasting_first, step="post")
    for name, style in (("reserved", ":"), ("device", "--"), ("required", "-")):
        axes.axhline(getattr(estimate, f"{name}_bytes") / GIB, color="grey", linestyle=style, label=name)
    axes.set(title="Rehearsed on a stand-in GPU: a prediction", xlabel="allocations and frees", ylabel="GiB")
    axes.margins(x=0)
    figure.legend(loc="outside right upper", reverse=True)
    figure.savefig(path)
