"""A job's options in a YAML file."""

from dataclasses import fields
from pathlib import Path
from typing import Any, get_origin

from cumulus.errors import InputError
from cumulus.storage.files import expand_home
from cumulus.text.documents import Blank, yaml_documents
from cumulus.text.user_files import read_user_text
from cumulus_scheduler.backends.registry import JobOptions


def read_job_file(path: Path) -> dict[str, Any]:
    """The options in it, as text that each converts for itself, with their paths made relative to the file."""
    documents = yaml_documents(read_user_text(path), path, as_text=True)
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
        elif name in lists and name != "args" and isinstance(value, str):
            value = [value]
        options[name] = value
    if options.get("command") or options.get("data"):
        options.setdefault("cwd", ".")
    for name in ("script", "requirements_file", "storage", "project", "cwd"):
        if isinstance(value := options.get(name), str) and "://" not in value:
            options[name] = str(path.parent.absolute() / expand_home(value))
    return options
