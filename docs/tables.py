"""Writes the tables of reference.md from the code. Run it after changing a command, an option or a setting."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from typer.main import get_group

from cumulus_scheduler.backends.registry import JobOptions, Settings
from cumulus_scheduler.cli import build_app

PAGE = Path(__file__).with_name("reference.md")
_GENERATED = re.compile(r"(<!-- docs/tables.py: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_current_tables(page: str) -> str:
    commands = get_group(build_app()).commands
    tables = {
        "commands": _table(("Command", "What it does"), _commands(commands)),
        "options": _table(("Option", "Default", "Meaning"), map(_option, fields(JobOptions))),
        "settings": _table(("Setting", "Default", "Meaning"), map(_option, fields(Settings))),
        "rehearse": _table(("Flag", "Default", "Meaning"), _flags(commands["rehearse"])),
    }
    return _GENERATED.sub(lambda found: f"{found[1]}{tables[found[2]]}{found[3]}", page)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, *rows))
    return f"| {first} |\n{'|---' * len(header)}|\n" + "".join(f"| {row} |\n" for row in others)


def _commands(commands: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, command in commands.items():
        if not command.hidden:
            yield f"`{prefix}{name}`", " ".join((command.help or "").split("\n\n")[0].split())
            yield from _commands(getattr(command, "commands", {}), f"{prefix}{name} ")


def _option(item: "Field[Any]") -> tuple[str, str, str]:
    return f"`{item.name}`", _default(item.default), item.metadata["description"]


def _flags(command: Any) -> Iterator[tuple[str, str, str]]:
    for flag in command.params:
        if flag.param_type_name == "option":
            name = " ".join(filter(None, [flag.opts[0], flag.metavar]))
            yield f"`{name}`", "" if flag.is_flag else _default(flag.default), flag.help


def _default(value: object) -> str:
    if value in (None, MISSING, ""):
        return ""
    return f"`{value:g}`" if isinstance(value, float) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
