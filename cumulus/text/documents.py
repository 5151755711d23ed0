"""JSON, TOML and YAML that a person wrote, parsed within limits."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError, InputError
from cumulus.units import MIB, format_size

DEEPEST_NESTING = 32
LARGEST_YAML_BYTES = 4 * MIB
MOST_YAML_VALUES = 2_000_000
_LETTERS_IN_A_VALUE = 32
"""A longer text counts as several."""
_CURLY_QUOTED = re.compile("[\u201c\u2018].*[\u201d\u2019]")


class Blank(str):
    """Nothing, `~` or `null`, as it was written."""


class _SpelledFloat(float):
    """Remembers how it was written, because version 2.10 is not version 2.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def json_documents(text: str, path: Path) -> Iterator[Any]:
    """One value, or several after each other as in JSON Lines."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            _refuse_repeats((key, str(path)) for key, _ in pairs)
        return values

    decoder = json.JSONDecoder(parse_float=_SpelledFloat, object_pairs_hook=without_repeats)
    position = 0
    while True:
        while text[position : position + 1].isspace():
            position += 1
        if position == len(text):
            return
        try:
            document, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise _too_deep(path) from None
        except InputError:
            raise
        except ValueError as error:
            fix = "JSON takes straight double quotes, and no comments or trailing commas."
            raise CumulusError(f"{path} is not valid JSON: {error}. {fix}") from None
        _check_nesting(document, path)
        yield document


def toml_document(text: str, path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        document = tomllib.loads(text, parse_float=_SpelledFloat)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        fix = 'Write one `name = value` a line, with text in straight quotes: storage = "s3://bucket".'
        raise CumulusError(f"{path} is not valid TOML: {error}. {fix}") from None
    _check_nesting(document, path)
    return document


def yaml_documents(text: str, path: Path, *, as_text: bool = False, most_values: int = MOST_YAML_VALUES) -> list[Any]:
    """With `as_text` no value is converted, where YAML would turn 1:30:00, no and 010 into 5400, False and 8."""
    import yaml

    if len(text) > LARGEST_YAML_BYTES:
        raise InputError("file", str(path), f"is larger than {format_size(LARGEST_YAML_BYTES)}", "Use CSV or JSON.")
    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):  # type: ignore[misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
            _refuse_repeats((key.value, f"{path}, line {key.start_mark.line + 1}") for key in keys)
            return super().construct_mapping(node, deep)

    for kind in ("bool", "int", "float", "timestamp", "value", "merge") if as_text else ():
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", Loader.construct_scalar)
    if as_text:
        Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: Blank(node.value))
    else:
        Loader.add_constructor("tag:yaml.org,2002:float", _spelled)
    try:
        _check_events(yaml.parse(text, Loader), path, as_text, most_values)
        documents = [item for item in yaml.load_all(text, Loader) if not isinstance(item, Blank | None)]
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        raise CumulusError(
            f"{where} is not valid YAML: {problem}. Write `name: value`, and indent with spaces."
        ) from None
    _check_nesting(documents, path)
    return documents


def _spelled(_: object, node: Any) -> Any:
    try:
        return _SpelledFloat(node.value)
    except ValueError:
        return node.value


def _check_events(events: Iterator[Any], path: Path, as_text: bool, most_values: int) -> None:
    """Counts before anything is built, because a few lines of aliases can stand for billions of values."""
    import yaml

    count, sizes = 0, dict[str, int]()
    opened: list[tuple[str, int]] = []
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            count += (size := len(event.value) // _LETTERS_IN_A_VALUE)
            sizes[event.anchor or ""] = size
        if isinstance(event, yaml.AliasEvent):
            # An anchor that is still open would contain itself.
            circular = any(anchor == event.anchor for anchor, _ in opened)
            count += most_values if circular else sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor or "", count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif as_text and isinstance(event, yaml.ScalarEvent) and not event.style:
            where = f"{path}, line {event.start_mark and event.start_mark.line + 1}"
            if _CURLY_QUOTED.fullmatch(event.value):
                raise CumulusError(
                    f"{where} has curly quotes, which would become part of the value. Use straight ones."
                )
            if (event.tag or "").startswith("!"):
                raise CumulusError(
                    f"{where} has a value that starts with !, which YAML takes for a tag. Put it in quotes."
                )
        count += 1
        if len(opened) > DEEPEST_NESTING:
            raise _too_deep(path)
        if count > most_values:
            fix = "Check its anchors, and keep long lists in a file of their own."
            raise InputError("file", str(path), f"stands for over {most_values:,} values", fix)


def _check_nesting(document: Any, path: Path) -> None:
    level = [document]
    for _ in range(DEEPEST_NESTING):
        parents = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not (level := [child for parent in parents for child in parent if type(child) in (dict, list)]):
            return
    raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(
        "file", str(path), f"is nested over {DEEPEST_NESTING} levels deep", "Check its brackets and indents."
    )


def _refuse_repeats(keys: Iterable[tuple[str, str]]) -> None:
    """Each key comes with its place."""
    seen = set()
    for key, where in keys:
        if key in seen:
            raise InputError("key", key, f"is given twice in one entry ({where})", "Keep one.")
        seen.add(key)
