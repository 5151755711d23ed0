"""A rehearsal's answer."""

from dataclasses import asdict, dataclass
from typing import Any

from cumulus_predictor.result import Estimate


@dataclass(frozen=True)
class Line:
    """A line of code, and the tensors that it asked for which are live at the peak."""

    file: str
    number: int
    code: str
    size_bytes: int
    inside: tuple["Line", ...] = ()
    """For a line of the user's, the lines of libraries that asked for most of that."""


@dataclass(frozen=True, kw_only=True)
class Rehearsal(Estimate):
    """An `Estimate` from a run on the stand-in GPU. It is a prediction: nothing was measured."""

    lines: tuple[Line, ...] = ()
    """Those that hold the most memory, largest first."""
    steps: int = 0
    """The optimizer steps that it ran."""
    was_stopped: bool = True
    """False if the command ran to its own end."""
    is_complete: bool = True
    """False if the real peak may lie far higher: it was stopped before its second step, or while memory grew."""

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "lines": [asdict(line) for line in self.lines]}


def restored(*, notes: list[str], lines: list[dict[str, Any]], **others: Any) -> Rehearsal:
    """The inverse of `to_dict`."""
    others["learned_from"] = tuple(others.get("learned_from", ()))
    return Rehearsal(notes=tuple(notes), lines=tuple(map(_line, lines)), **others)


def _line(fields: dict[str, Any]) -> Line:
    return Line(**{**fields, "inside": tuple(map(_line, fields["inside"]))})
