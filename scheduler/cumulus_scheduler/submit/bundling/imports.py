"""The local files behind a module's import statements."""

import ast
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_LONGEST_NAME_BYTES = 200


def imported_names(nodes: Iterable[ast.AST]) -> Iterator[tuple[int, str]]:
    """Each dotted name that may be a module, with its number of leading dots."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names)


def locate(name: str, folder: Path) -> Path | None:
    """The module file or top-level package in `folder` that importing `name` would load from."""
    top, _, rest = name.partition(".")
    if not top.isidentifier() or len(top.encode()) > _LONGEST_NAME_BYTES:
        return None
    if (folder / top / "__init__.py").is_file():
        return folder / top
    for suffix in (".py", *EXTENSION_SUFFIXES):
        if (module := folder / f"{top}{suffix}").is_file():
            return module
    # A folder with no __init__.py loses to an installed package, as `wandb/` and `datasets/` often do. It counts only
    # if it holds the module that is asked for.
    if rest and (folder / top).is_dir() and locate(rest, folder / top):
        return folder / top
    return None
