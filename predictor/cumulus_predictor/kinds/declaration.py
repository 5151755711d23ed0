"""How a workload's setting is declared. Its flag, its hint, its column and its features all follow from that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from cumulus_predictor.kinds.readers import read_choice, read_count, read_flag

Hints = Literal["model_architecture", "training_config"]
EITHER_HINTS: tuple[Hints, ...] = ("model_architecture", "training_config")


@dataclass(frozen=True)
class Setting:
    help: str
    read: Callable[[str, object], Any]
    metavar: str | None
    """What `cumulus predict` shows for the value. None makes it a switch."""
    choices: tuple[str, ...] = ()
    short_flags: tuple[str, ...] = ()
    hints: tuple[Hints, ...] = ("training_config",)
    """The dictionaries of a submitted job that take it by its own name."""
    features: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    """What the learned correction may know of its value, by name."""


def setting(
    help: str, read: Callable[[str, object], Any], metavar: str | None, default: Any = None, **more: Any
) -> Any:
    return field(default=default, metadata={"setting": Setting(help, read, metavar, **more)})


def count(help: str, largest: int, **more: Any) -> Any:
    """`largest` is far beyond any real job, so a larger value is a mistake. Refusing it keeps every estimate quick."""
    return setting(help, partial(read_count, largest=largest), "N", **more)


def choice(choices: str, help: str = "", **more: Any) -> Any:
    words = tuple(choices.split())
    help = f"{help} One of: {', '.join(words)}.".strip()
    return setting(help, partial(read_choice, choices=words), "NAME", choices=words, **more)


def switch(help: str, default: bool | None = False, **more: Any) -> Any:
    return setting(help, read_flag, None, default, **more)
