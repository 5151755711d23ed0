"""Whose code a frame belongs to."""

import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

Place = tuple[str, int]
"""A file and a line."""

_HIDDEN = (Path(torch.__path__[0]), Path(__file__).parents[1])


@cache
def owner(file: str) -> Literal["user", "library", "nobody"]:
    """Nobody asks about the lines of PyTorch, of Python itself or of the stand-in."""
    path = Path(file)
    if file.startswith("<"):
        return "user" if file == "<string>" else "nobody"
    if any(map(path.is_relative_to, _HIDDEN)) or "torchinductor" in file:
        return "nobody"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    is_pythons = any(path.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "scripts"))
    return "nobody" if is_pythons else "user"


def stack(frame: FrameType | None = None) -> Iterator[Place]:
    """Innermost first."""
    frame = frame or sys._getframe()
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def innermost(places: Iterable[Place], *owners: str) -> Place | None:
    return next((place for place in places if owner(place[0]) in owners), None)
