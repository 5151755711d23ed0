"""The command lines of the three tools, taken apart."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

AXOLOTL, LLAMA_FACTORY, TRL = "axolotl", "LLaMA-Factory", "TRL"
CONFIG_SUFFIXES = (".yaml", ".yml")

_TRLS_OTHER_COMMANDS = ("env", "skills", "vllm-serve", "chat")
_PYTHON = re.compile(r"python[\d.]*")


@dataclass(frozen=True)
class Invocation:
    tool: str
    config: str | None
    overrides: dict[str, Any] = field(default_factory=dict)
    """What the command sets in place of the file."""
    launcher_flags: dict[str, Any] = field(default_factory=dict)
    is_accelerate: bool = False
    task: str = ""
    """TRL's subcommand."""


def parse(command: Sequence[str]) -> Invocation | None:
    """None for a command that is not one of these tools' ways to train."""
    program, *words = command
    match Path(program).name, words:
        case "trl", [task, *rest] if task.isalpha() and task not in _TRLS_OTHER_COMMANDS:
            flags = _flags(rest)
            return Invocation(TRL, flags.pop("config", None), flags, task=task)
        case "llamafactory-cli" | "lmf", ["train", *rest]:
            config, rest = _without_config(rest)
            return Invocation(LLAMA_FACTORY, config, _assignments(rest) if config else _flags(rest))
        case "axolotl", ["train", *rest]:
            end = rest.index("--") if "--" in rest else len(rest)
            return _axolotl(rest[:end], rest[end + 1 :], "accelerate")
        case name, _ if "axolotl.cli.train" in words:
            at = words.index("axolotl.cli.train")
            launcher = "python" if _PYTHON.fullmatch(name) else name
            if launcher in ("python", "accelerate", "torchrun") and words[at - 1] in ("-m", "--module"):
                return _axolotl(words[at + 1 :], words[: at - 1], launcher)
    return None


def _axolotl(words: Sequence[str], launcher_words: Sequence[str], launcher: str) -> Invocation:
    config, rest = _without_config(words)
    flags = _flags(rest)
    is_accelerate = flags.pop("launcher", launcher) == "accelerate"
    return Invocation(AXOLOTL, config, flags, _flags(launcher_words), is_accelerate)


def _without_config(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The first YAML file that is no flag's value."""
    for index, word in enumerate(words):
        follows_flag = index > 0 and words[index - 1].startswith("--") and "=" not in words[index - 1]
        if word.endswith(CONFIG_SUFFIXES) and "=" not in word and not follows_flag:
            return word, [*words[:index], *words[index + 1 :]]
    return None, list(words)


def _flags(words: Sequence[str]) -> dict[str, Any]:
    """`--name value`, `--name=value`, `--name a b`, `--name` and `--no-name`."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values[name.replace("-", "_")] = current = [value] if equals else []
        else:
            current.append(word)
    flags: dict[str, Any] = {}
    for name, given in values.items():
        if given:
            flags[name] = _value(given[0]) if len(given) == 1 else given
        else:
            flags[name.removeprefix("no_")] = not name.startswith("no_")
    return flags


def _assignments(words: Sequence[str]) -> dict[str, Any]:
    return {name: _value(value) for name, _, value in (word.partition("=") for word in words)}


def _value(text: str) -> Any:
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return None if text in ("null", "None") else text
