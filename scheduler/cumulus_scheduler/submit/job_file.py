"""A job's options in a file of YAML, JSON or TOML."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, get_origin

from cumulus.errors import InputError
from cumulus.storage.files import expand_home
from cumulus.text.documents import Blank, json_documents, toml_document, yaml_documents
from cumulus.text.user_files import read_user_text
from cumulus_scheduler.backends.registry import JobOptions

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
MOST_VALUES = 100_000


def read_job_file(path: Path) -> dict[str, Any]:
    """The options in it, with their paths made relative to the file."""
    documents = _documents(read_user_text(path), path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        problem = "holds several documents" if len(documents) > 1 else "holds no options"
        raise InputError("job file", str(path), problem, "Describe one job, from a line such as `script: train.py`.")
    options: dict[str, Any] = {}
    lists = {item.name for item in fields(JobOptions) if get_origin(item.type) is list}
    for key, value in documents[0].items():
        name = key.lower().replace("-", "_")
        if name in options:
            raise InputError("option", key, f"is given twice in {path}", "Keep one.")
        if isinstance(value, Blank):
            value = None
        elif name in ("model_architecture", "training_config") and isinstance(value, dict):
            value = {
                hint: _hint(hint, item, path) for hint, item in value.items() if not isinstance(item, Blank | None)
            }
        elif name in lists and name != "args" and isinstance(value, str):
            value = [value]
        options[name] = value
    if options.get("command") or options.get("data"):
        options.setdefault("cwd", ".")
    for name in ("script", "requirements_file", "storage", "project", "cwd"):
        if isinstance(value := options.get(name), str) and "://" not in value:
            options[name] = str(path.parent.absolute() / expand_home(value))
    return options


def _documents(text: str, path: Path) -> list[Any]:
    """YAML's values stay text, which each option converts for itself."""
    if path.suffix.lower() == ".toml":
        return [toml_document(text, path)]
    if path.suffix.lower() == ".json":
        return list(json_documents(text, path))
    return yaml_documents(text, path, as_text=True, most_values=MOST_VALUES)


def _hint(name: str, value: Any, file: Path) -> Any:
    """A model may be a folder or a config beside the file."""
    if isinstance(value, str) and name == "base_model":
        beside = file.parent.absolute() / expand_home(value)
        if value.startswith(("./", "../")) or os.path.exists(beside):  # noqa: PTH110 - Path's own raises on a long name.
            return str(beside)
    return value
