"""The text at the top of a run's page in MLflow: predicted against measured memory, and what happened when."""

import time
from collections.abc import Mapping, Sequence

from cumulus.tracking.events import Event

MOST_MOMENTS = 25
_LONGEST_MESSAGE = 200
_QUANTITIES = ("allocated", "reserved", "device")


def moment(event: Event, message: str) -> str:
    clock = time.strftime("%b %d %H:%M:%S", time.localtime(event.time))
    return f"{clock}  {event.fields.get('status', ''):<10} {' '.join(message.split())[:_LONGEST_MESSAGE]}"


def describe(vram_gib: Mapping[str, float], moments: Sequence[str]) -> str:
    """Markdown. The moments quote the job, so they go in an indented block, where nothing is markup."""
    lines = []
    if vram_gib:
        lines += ["| GPU memory | predicted | measured |", "|---|--:|--:|"]
        for quantity in _QUANTITIES:
            sizes = [vram_gib.get(f"vram/{kind}_{quantity}_gib") for kind in ("predicted", "measured")]
            lines.append(f"| {quantity} | {' | '.join('-' if size is None else f'{size:.2f} GiB' for size in sizes)} |")
    return "\n".join([*lines, "", "Timeline:", "", *(f"    {line}" for line in moments)]).lstrip()
