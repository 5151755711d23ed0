"""Options that are declared once, as the fields of a dataclass, and that pydantic validates.

They are plain dataclasses, so that a process which only reads stored options never loads pydantic.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, TypeVar, cast

from cumulus.errors import CumulusError, InputError, suggest

T = TypeVar("T")
S = TypeVar("S", bound="OptionSet")


def option(default: T, description: str, **limits: object) -> T:
    """A dataclass field. The description is both its help text and the fix in its errors; `limits` are pydantic's."""
    metadata = {"description": description, **limits}
    if isinstance(default, list | dict):
        return cast(T, field(default_factory=default.copy, metadata=metadata))
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class OptionSet:
    """Sets are joined by deriving from several."""

    __pydantic_config__ = {"coerce_numbers_to_str": True, "allow_inf_nan": False}  # noqa: RUF012

    @classmethod
    def validated(cls: type[S], values: Mapping[str, Any], noun: str) -> S:
        """Text is converted, so flags, files, variables and Python calls are all checked here. None is not given."""
        from pydantic import TypeAdapter, ValidationError

        known, given = {item.name: item for item in fields(cls)}, {}
        for name, value in values.items():
            if name not in known:
                raise InputError(noun, name, "is unknown", suggest(name, known))
            if isinstance(value, bool) and "bool" not in str(known[name].type):
                raise InputError(name, value, "is a truth value", known[name].metadata["description"])
            if value is not None:
                given[name] = value if known[name].type == dict[str, Any] else _as_text(value)
        try:
            options = TypeAdapter(cls).validate_python(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise _explained(first, noun, known[str(first["loc"][0])].metadata["description"]) from None
        options.check()
        return options

    @classmethod
    def among(cls: type[S], values: Mapping[str, Any]) -> S:
        """This set's part of values that have been validated."""
        return cls(**{item.name: values[item.name] for item in fields(cls) if item.name in values})

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """One that an earlier release pickled gets the defaults of the options that have been added since."""
        vars(self).update({**vars(type(self)()), **state})

    def check(self) -> None:
        """Raise InputError for what the fields' types cannot say."""


def _as_text(value: Any) -> object:
    """What people pass where text is wanted, and pydantic would refuse: paths, truth values and NumPy's numbers."""
    if isinstance(value, Mapping):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", None) != 0:
        return [_as_text(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_foreign_number = isinstance(value, Real) and not isinstance(value, int | float)
    return str(value) if isinstance(value, bool) or is_foreign_number else value


def _explained(error: Mapping[str, Any], noun: str, fix: str) -> CumulusError:
    name, shown = error["loc"][0], error["input"]
    if error["type"] == "missing":
        return CumulusError(f"The {noun} {name!r} is missing. {fix}")
    if name == "env":  # It carries secrets, and errors end up in logs.
        name, shown = " ".join(map(str, error["loc"][:2])), type(shown)
    _, should, what = error["msg"].partition(" should ")
    return InputError(name, shown, f"is not valid: it should {what}" if should else "is not valid", fix)
