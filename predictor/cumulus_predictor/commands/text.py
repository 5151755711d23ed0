"""Text for a terminal. It is laid out here because importing rich takes longer than an estimate."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence

import typer

from cumulus.text.console import printable

_BAR_CELLS = 30
_LONGEST_NAME = 48


def shortened(name: str) -> str:
    """The end of a path says more than its start."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def short_id(profile_id: str) -> str:
    """A generated id is known by its start. One that somebody chose may differ from others only at its end."""
    return profile_id[:8] if re.fullmatch("[0-9a-f]{32}", str(profile_id)) else str(profile_id)


def columns(rows: Sequence[Sequence[object]], *, right: Collection[int] = (), indent: int = 0) -> list[str]:
    """Aligned lines. `right` has the positions of the columns of figures."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join((str.rjust if index in right else str.ljust)(cell, widths[index]) for index, cell in enumerate(row))
        for row in cells
    )
    return [" " * indent + line.rstrip() for line in lines]


def settings(values: Mapping[str, object]) -> str:
    spelled = {name: ",".join(value) if isinstance(value, list) else value for name, value in values.items()}
    return printable(" ".join(f"{name}={value}" for name, value in spelled.items()))


def bar(share: float) -> str:
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    return block * round(share * _BAR_CELLS)


def show(lines: Sequence[str]) -> None:
    """Styles are dropped unless the output is a terminal."""
    typer.echo("\n".join(lines))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
