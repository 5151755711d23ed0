"""The callback's options, checked once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cumulus.errors import InputError
from cumulus.training.options import SavingOptions, check_count, check_switch


@dataclass(frozen=True, kw_only=True)
class Options(SavingOptions):
    every_seconds: float | None = 300.0
    keep_epochs: tuple[int, ...] = ()
    skip_parameters: tuple[str, ...] = ()
    skip_frozen: bool = False

    @classmethod
    def checked(cls, *, keep_epochs: object = (), skip_parameters: object = (), **given: Any) -> "Options":
        options = super().checked(
            keep_epochs=_as_tuple(keep_epochs), skip_parameters=_as_tuple(skip_parameters), **given
        )
        check_switch("skip_frozen", options.skip_frozen)
        for epoch in options.keep_epochs:
            check_count("keep_epochs", epoch, least=0)
        for pattern in options.skip_parameters:
            if not isinstance(pattern, str):
                raise InputError("skip_parameters", pattern, "is not a pattern", "Write, for example, 'backbone.*'.")
        return options


def _as_tuple(value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
