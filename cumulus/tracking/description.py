"""The text at the top of a run's page in MLflow: predicted against measured memory, and what happened when."""

import textwrap
import time
from collections.abc import Mapping, Sequence

from cumulus.tracking.events import Event

MOST_MOMENTS = 20
_LONGEST_MESSAGE = 200
_COLUMNS = 72
"""A longer line would push the rest of the page out of the window."""


def moment(event: Event, message: str) -> str:
    clock = time.strftime("%b %d %H:%M:%S", time.localtime(event.time))
    return f"{clock}  {event.fields.get('status', ''):<10} {' '.join(message.split())[:_LONGEST_MESSAGE]}"


def describe(vram_gib: Mapping[str, float], moments: Sequence[str]) -> str:
    """An indented block of Markdown, since the moments quote the job, and in such a block nothing is markup."""
    lines = []
    if vram_gib:
        lines.append(f"{'GPU memory':<12}{'allocated':>12}{'reserved':>12}{'device':>12}")
        has_stand_in = any(key.startswith("vram/stand_in_") for key in vram_gib)
        for kind in ("predicted", "measured", *(["stand_in"] if has_stand_in else [])):
            sizes = [vram_gib.get(f"vram/{kind}_{quantity}_gib") for quantity in ("allocated", "reserved", "device")]
            cells = (f"{'-':>12}" if gib is None else f"{gib:8.2f} GiB" for gib in sizes)
            lines.append(f"{kind.replace('_', '-'):<12}{''.join(cells)}")
        lines.append("")
    for text in moments:
        lines += textwrap.wrap(text, _COLUMNS, subsequent_indent=" " * 28)
    return "\n".join(f"    {line}" for line in lines)
