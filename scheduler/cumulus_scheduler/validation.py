"""Turning what a user wrote into a dataclass, or into an error that names the value, the problem and the fix."""

from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from functools import cache
from typing import Any, TypeVar, cast

from cumulus.errors import CumulusError, InputError, suggest

T = TypeVar("T")


def option(default: T, description: str, **limits: object) -> T:
    """A dataclass field. The description is both its help text and the fix in its errors; `limits` are pydantic's."""
    metadata = {"description": description, **limits}
    if isinstance(default, list | dict):
        return cast(T, field(default_factory=default.copy, metadata=metadata))
    return field(default=default, metadata=metadata)


def validate(kind: type[T], values: Mapping[str, Any], noun: str) -> T:
    """Text is converted, so flags, files, variables and Python calls are all checked here. None means not given."""
    from pydantic import ValidationError

    known = {item.name: item for item in fields(kind)}  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in known:
            raise InputError(noun, name, "is unknown", suggest(name, known))
        if isinstance(value, bool) and "bool" not in str(known[name].type):
            raise InputError(name, value, "is a truth value", known[name].metadata["description"])
    given = {name: value for name, value in values.items() if value is not None}
    for name, item in known.items():
        if name not in given and item.default is MISSING and item.default_factory is MISSING:
            raise CumulusError(f"The {noun} {name!r} is missing. {item.metadata['description']}")
    try:
        result: T = _adapter(cast(Any, kind)).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(own := first.get("ctx", {}).get("error"), InputError):
            raise own from None
        name = str(first["loc"][0])
        # `env` carries secrets, and errors end up in logs.
        shown = type(first["input"]) if name == "env" else first["input"]
        problem = f"is not valid: it {first['msg'].split(' ', 1)[1]}" if " should " in first["msg"] else "is not valid"
        raise InputError(name, shown, problem, known[name].metadata["description"]) from None
    return result


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, with_config

    return TypeAdapter(with_config(ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))(kind))
