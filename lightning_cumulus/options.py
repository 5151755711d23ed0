"""The callback's options, checked once."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cumulus.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    checkpoint_dir: str | None = None
    name: str | None = None
    every_n_steps: int | None = None
    every_seconds: float | None = 300.0
    keep_last: int = 2
    keep_epochs: tuple[int, ...] = ()
    skip_parameters: tuple[str, ...] = ()
    skip_frozen: bool = False
    resume: bool = True
    requeue: bool = True

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        folder, seconds = given["checkpoint_dir"], given["every_seconds"]
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder).strip()):
            raise InputError(
                "checkpoint_dir", folder, "is not a folder", "Give a path or a URL such as 's3://bucket/x'."
            )
        if given["name"] is not None and not (isinstance(given["name"], str) and given["name"]):
            raise InputError("name", given["name"], "is not a name", "Give some text, such as 'fold-3'.")
        if seconds is not None and (type(seconds) not in (int, float) or not seconds > 0):
            raise InputError("every_seconds", seconds, "is not a duration", "Use a number above 0, or None for never.")
        for flag in ("skip_frozen", "resume", "requeue"):
            if not isinstance(given[flag], bool):
                raise InputError(flag, given[flag], "is neither True nor False", "Use one of the two.")
        if given["every_n_steps"] is not None:
            _check_count("every_n_steps", given["every_n_steps"], least=1)
        _check_count("keep_last", given["keep_last"], least=1)
        epochs, patterns = _as_tuple(given["keep_epochs"]), _as_tuple(given["skip_parameters"])
        for epoch in epochs:
            _check_count("keep_epochs", epoch, least=0)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise InputError("skip_parameters", pattern, "is not a pattern", "Write, for example, 'backbone.*'.")
        folder = None if folder is None else os.fspath(folder)
        return cls(**{**given, "checkpoint_dir": folder, "keep_epochs": epochs, "skip_parameters": patterns})


def _check_count(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise InputError(name, value, f"is not a whole number of at least {least}", "Use one that is.")


def _as_tuple(value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
