"""The picture of a run's GPU memory that goes to MLflow."""

from collections import defaultdict
from typing import TYPE_CHECKING

from cumulus.profiles.profile import is_stand_in
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events
from cumulus.units import GIB

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"device": "tab:red", "reserved": "tab:orange", "allocated": "tab:blue"}


def draw_vram_timeline(folder: RunFolder) -> "Figure":
    """The peak so far of each quantity over time, with a line for each rank of each attempt."""
    from matplotlib.figure import Figure

    lines: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    start = predicted = None
    title = ""
    for event in read_events(folder):
        start = start or event.time
        if event.kind == "metrics":
            predicted = event.fields["values"].get("vram/predicted_device_gib", predicted)
        elif event.kind == "profile":
            profile = event.fields["profile"]
            if is_stand_in(profile["gpu_name"]):
                title = "A stand-in GPU's figures, not measurements"
            for quantity in _COLOURS:
                if size := profile[f"{quantity}_bytes"]:
                    lines[quantity, profile["id"]].append(((event.time - start) / 60, size / GIB))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for (quantity, _), points in lines.items():
        axes.step(*zip(*points, strict=True), where="post", marker=".", color=_COLOURS[quantity], label=quantity)
    if predicted is not None:
        axes.axhline(predicted, color="grey", linestyle="--", label="predicted (device)")
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys())
    axes.set(title=title, xlabel="minutes", ylabel="peak so far, GiB", ylim=(0, None))
    return figure
