"""The options of saving that every trainer has, checked once."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

from cumulus.errors import InputError

S = TypeVar("S", bound="SavingOptions")


@dataclass(frozen=True, kw_only=True)
class SavingOptions:
    checkpoint_dir: str | None = None
    name: str | None = None
    every_n_steps: int | None = None
    every_seconds: float | None = None
    keep_last: int = 2
    resume: bool = True
    requeue: bool = True

    @classmethod
    def checked(cls: type[S], *, checkpoint_dir: object = None, **given: Any) -> S:
        folder = os.fspath(checkpoint_dir) if isinstance(checkpoint_dir, os.PathLike) else checkpoint_dir
        if folder is not None and not (isinstance(folder, str) and folder.strip()):
            fix = "Give a path or a URL such as 's3://bucket/x'."
            raise InputError("checkpoint_dir", checkpoint_dir, "is not a folder", fix)
        options = cls(checkpoint_dir=folder, **given)
        if options.name is not None and not (isinstance(options.name, str) and options.name):
            raise InputError("name", options.name, "is not a name", "Give some text, such as 'fold-3'.")
        seconds = options.every_seconds
        if seconds is not None and (type(seconds) not in (int, float) or not seconds > 0):
            raise InputError("every_seconds", seconds, "is not a duration", "Use a number above 0, or None for never.")
        check_switch("resume", options.resume)
        check_switch("requeue", options.requeue)
        if options.every_n_steps is not None:
            check_count("every_n_steps", options.every_n_steps, least=1)
        check_count("keep_last", options.keep_last, least=1)
        return options


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(name, value, "is neither True nor False", "Use one of the two.")


def check_count(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise InputError(name, value, f"is not a whole number of at least {least}", "Use one that is.")
