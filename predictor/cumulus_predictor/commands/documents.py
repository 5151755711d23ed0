"""JSON and YAML that a person wrote, parsed within limits."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError, InputError
from cumulus.units import MIB, format_size

DEEPEST_NESTING = 32
LARGEST_YAML_BYTES = 4 * MIB
MOST_YAML_VALUES = 2_000_000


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
            _refuse_repeats([key for key, _ in pairs], str(path))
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


def yaml_documents(text: str, path: Path) -> list[Any]:
    import yaml

    if len(text) > LARGEST_YAML_BYTES:
        raise InputError("file", str(path), f"is larger than {format_size(LARGEST_YAML_BYTES)}", "Use CSV or JSON.")
    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):  # type: ignore[misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
            _refuse_repeats(keys, f"{path}, line {node.start_mark.line + 1}")
            return super().construct_mapping(node, deep)

    def spelled(loader: Any, node: Any) -> Any:
        try:
            return _SpelledFloat(node.value)
        except ValueError:
            return node.value

    Loader.add_constructor("tag:yaml.org,2002:float", spelled)
    try:
        _check_expansion(yaml.parse(text, Loader), path)
        documents = [document for document in yaml.load_all(text, Loader) if document is not None]
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise CumulusError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct that line.") from None
    _check_nesting(documents, path)
    return documents


def _check_expansion(events: Iterator[Any], path: Path) -> None:
    """Counts before anything is built, because a few lines of aliases can stand for billions of values."""
    import yaml

    count, sizes = 0, dict[str, int]()
    opened: list[tuple[str, int]] = []
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            # An anchor that is still open would contain itself.
            circular = any(anchor == event.anchor for anchor, _ in opened)
            count += MOST_YAML_VALUES if circular else sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor or "", count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += 1
        if len(opened) > DEEPEST_NESTING:
            raise _too_deep(path)
        if count > MOST_YAML_VALUES:
            raise InputError("file", str(path), f"stands for over {MOST_YAML_VALUES:,} values", "Check its anchors.")


def _check_nesting(document: Any, path: Path) -> None:
    level = [document]
    for _ in range(DEEPEST_NESTING):
        parents = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not (level := [child for parent in parents for child in parent if type(child) in (dict, list)]):
            return
    raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError("file", str(path), f"is nested over {DEEPEST_NESTING} levels deep", "Use a flat list of entries.")


def _refuse_repeats(keys: list[str], where: str) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise InputError("key", key, f"is given twice in one entry of {where}", "Keep one.")
