"""From a config file, or from a command that names one, to a recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.recipes import axolotl, llama_factory, trl
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.invocation import AXOLOTL, LLAMA_FACTORY, TRL, Invocation
from cumulus_predictor.recipes.keys import KeyEntry, Keys
from cumulus_predictor.recipes.recipe import Recipe

_COMMAND = "the command"
_PACKAGES = {AXOLOTL: "axolotl", LLAMA_FACTORY: "llamafactory", TRL: "trl"}


def read_file(
    path: Path,
    options: Mapping[str, Any],
    *,
    accelerate: str | None = None,
    deepspeed: str | None = None,
    edits: Mapping[str, Any] | None = None,
) -> Recipe:
    """`options` are fields of the workload. They, the two files and the keys in `edits` replace what the config says.

    A relative path is looked for in the working folder, as the tools do, and then beside the config.
    """
    keys = Keys.from_file(path)
    tool = _tool_of(keys, path)
    keys.override(edits or {}, path.name)
    task = str(options.get("objective") or trl.likely_task(keys)).lower() if tool == TRL else ""
    overrides = {"deepspeed": deepspeed} if deepspeed else {}
    flags = {"accelerate_config": accelerate} if accelerate else {}
    invocation = Invocation(tool, str(path), overrides, flags, tool == AXOLOTL, task)
    draft = RecipeDraft(_command_of(invocation), folders=(Path(), path.parent), files=[path])
    if task and "objective" not in options:
        draft.notes.append(f"A file does not name TRL's command. By its keys, this one is for `trl {task}`.")
    return Recipe.of(tool, _read(draft, keys, invocation), options)


def read_command(invocation: Invocation, folder: Path, *, gpu_count: int, runs_here: bool) -> Recipe:
    """For a job that runs in `folder`, and has that many GPUs. Its launcher may use fewer."""
    draft = RecipeDraft((), folders=(folder,), runs_here=runs_here)
    keys = draft.open(KeyEntry("config", str(invocation.config), _COMMAND)) if invocation.config else Keys({}, _COMMAND)
    ranks = _read(draft, keys, invocation).values.get("gpu_count", gpu_count)
    if ranks != gpu_count:
        draft.notes.append(f"Its gpu_count is {gpu_count}, but {draft.sources['gpu_count']} starts {ranks}.")
    return Recipe.of(invocation.tool, draft, {"gpu_count": min(ranks, gpu_count)})


def _read(draft: RecipeDraft, keys: Keys, invocation: Invocation) -> RecipeDraft:
    keys.override(invocation.overrides, _COMMAND)
    draft.set("trainer", "transformers", invocation.tool)
    if draft.installed(_PACKAGES[invocation.tool]):
        for package in ("torch", "transformers"):
            if version := draft.installed(package):
                draft.set(f"{package}_version", version, f"what is installed beside {invocation.tool}")
    if invocation.tool == TRL:
        keys.override(invocation.launcher_flags, _COMMAND)
        trl.read(draft, keys, invocation.task)
        return draft
    reader = axolotl if invocation.tool == AXOLOTL else llama_factory
    reader.read(draft, keys, Keys(invocation.launcher_flags, _COMMAND), is_accelerate=invocation.is_accelerate)
    return draft


def _tool_of(keys: Keys, path: Path) -> str:
    if "base_model" in keys:
        return AXOLOTL
    if "model_name_or_path" in keys:
        return LLAMA_FACTORY if any(name in keys for name in llama_factory.OWN_KEYS) else TRL
    fix = "Give a config of axolotl, LLaMA-Factory or TRL. A table of workloads goes after --from."
    if "distributed_type" in keys:
        fix = "It is Accelerate's file: give the trainer's config, and this one after --accelerate-config."
    raise InputError("file", str(path), "has neither base_model nor model_name_or_path", fix)


def _command_of(invocation: Invocation) -> list[str]:
    config, accelerate = str(invocation.config), invocation.launcher_flags.get("accelerate_config")
    flags = [word for name, value in invocation.overrides.items() for word in (f"--{name}", value)]
    if invocation.tool == TRL:
        launch = ["--accelerate_config", accelerate] if accelerate else []
        return ["trl", invocation.task, "--config", config, *flags, *launch]
    if invocation.tool == AXOLOTL:
        return ["axolotl", "train", config, *flags, *(["--", "--config_file", accelerate] if accelerate else [])]
    assignments = [f"{name}={value}" for name, value in invocation.overrides.items()]
    if accelerate:
        return ["accelerate", "launch", "--config_file", accelerate, "src/train.py", config, *assignments]
    return ["llamafactory-cli", "train", config, *assignments]
