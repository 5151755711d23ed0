"""Turning what a user wrote into a dataclass, or into an error that names the value, the problem and the fix."""

import os
from collections.abc import Mapping
from dataclasses import MISSING, Field, field, fields
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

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
    return kind(**{name: _convert(item, given[name]) for name, item in known.items() if name in given})


def _convert(item: "Field[Any]", value: object) -> Any:
    """With pydantic's core alone: its `TypeAdapter` takes longer to load than the rest of a submission takes."""
    from pydantic_core import SchemaValidator, ValidationError

    limits = dict(item.metadata)
    fix = limits.pop("description")
    validator = SchemaValidator(_schema(item.type, limits), {"coerce_numbers_to_str": True, "allow_inf_nan": False})
    try:
        return validator.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        name, shown = item.name, first["input"]
        if name == "env":  # It carries secrets, and errors end up in logs.
            name, shown = " ".join(["env", *map(str, first["loc"][:1])]), type(shown)
        problem = f"is not valid: it {first['msg'].split(' ', 1)[1]}" if " should " in first["msg"] else "is not valid"
        raise InputError(name, shown, problem, fix) from None


def _schema(kind: Any, limits: dict[str, Any]) -> Any:
    from pydantic_core import core_schema

    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        choices = [_schema(part, limits) for part in parts if part not in (NoneType, Path)]
        return core_schema.union_schema(choices)
    if origin is Literal:
        return core_schema.literal_schema(list(parts))
    if origin is list:
        return core_schema.list_schema(_schema(parts[0], {}), **limits)
    if origin is dict:
        return core_schema.dict_schema(_schema(parts[0], {}), _schema(parts[1], {}), **limits)
    if kind is str:
        return core_schema.no_info_before_validator_function(_as_plain, core_schema.str_schema(**limits))
    return {"type": {Any: "any", bool: "bool", int: "int", float: "float"}[kind], **limits}


def _as_plain(value: object) -> object:
    """What people pass where text is wanted: paths, truth values and NumPy's numbers. Pydantic takes Python's own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_foreign_number = isinstance(value, Real) and not isinstance(value, int | float)
    return str(value) if isinstance(value, bool) or is_foreign_number else value
