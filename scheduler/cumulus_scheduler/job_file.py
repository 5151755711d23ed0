"""A job's options in a YAML file."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any, get_origin

import yaml

from cumulus.errors import CumulusError, InputError
from cumulus.files import expand_home
from cumulus.user_text import read_user_text
from cumulus_scheduler.spec import JobSpec

MOST_VALUES = 100_000
DEEPEST_NESTING = 10
_NOTHING = ("", "~", "null", "Null", "NULL")


def read_job_file(path: Path) -> dict[str, Any]:
    """The options in it, with their paths made relative to the file.

    Every value is read as text and converted by the option that it belongs to. YAML's own guesses would turn the
    time limit 1:30:00, the name `no` and the argument 010 into 5400, False and 8.
    """
    try:
        root = yaml.compose(read_user_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it cannot be parsed")
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        fix = "Write one `option: value` a line, and indent with spaces."
        raise CumulusError(f"{where} is not valid YAML: {problem}. {fix}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError("job file", str(path), "holds no options", "Start with a line such as `script: train.py`.")
    options = {}
    lists = {item.name for item in fields(JobSpec) if get_origin(item.type) is list}
    for key, value in _Reader(path).read(root, 0).items():
        name = key.lower().replace("-", "_")
        if name in options:
            raise InputError("option", key, f"is given twice in {path}", "Keep one.")
        if name in lists and name != "args" and isinstance(value, str):
            value = [value]
        options[name] = value
    for name in ("script", "requirements_file", "storage"):
        if isinstance(value := options.get(name), str) and "://" not in value:
            options[name] = str(path.parent.absolute() / expand_home(value))
    return options


class _Reader:
    """Counts as it goes, because a few lines of aliases can stand for billions of values."""

    def __init__(self, path: Path) -> None:
        self._path, self._count = path, 0

    def read(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if self._count > MOST_VALUES or depth > DEEPEST_NESTING:
            problem = f"has over {MOST_VALUES:,} values or {DEEPEST_NESTING} levels"
            raise InputError("job file", str(self._path), problem, "Check its anchors and its indentation.")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        values = {}
        for key, value in node.value:
            where = f"{self._path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                raise CumulusError(f"{where} has a key that is not a plain name. Write each option out.")
            if key.value in values:
                raise InputError("key", key.value, f"is given twice ({where})", "Keep one.")
            values[key.value] = self.read(value, depth + 1)
        return values

    def _scalar(self, node: yaml.ScalarNode, depth: int) -> str | None:
        if node.style is None and re.fullmatch("[\u201c\u2018].*[\u201d\u2019]", node.value):
            where = f"{self._path}, line {node.start_mark.line + 1}"
            raise CumulusError(f"{where} has curly quotes, which would become part of the value. Use straight ones.")
        return None if depth == 1 and node.style is None and node.value in _NOTHING else str(node.value)
