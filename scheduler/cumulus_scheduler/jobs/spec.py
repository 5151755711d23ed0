"""What a user asks for. Each field is an argument of `submit`, a flag of `cumulus submit` and a key of a job file."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from cumulus.errors import CumulusError, InputError
from cumulus.units import parse_duration, parse_size
from cumulus_scheduler.options import OptionSet, option

MOST_TASKS = 10_000
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_OVERRIDE = re.compile(r"\+{0,2}\w[\w./@-]*=?")
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_LAUNCHER_MODULES = ("torch.distributed.", "accelerate", "deepspeed", "trl.cli")
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, kw_only=True)
class JobSpec(OptionSet):
    """What every backend understands."""

    script: str | Path | None = field(default=None, kw_only=False, metadata={"description": "The Python file to run."})
    command: list[str] | str = option([], "What to run instead of a script: a list of words, or a line for the shell.")
    args: list[str] = option([], "The script's or the command's arguments, as a list.")
    project: str | Path | None = option(None, "The folder to take along; by default the repository around cwd.")
    cwd: str | Path | None = option(None, "The folder that it runs in a copy of; by default the current one.")
    data: list[str] = option([], "Folders or files to use where they are, instead of copying them.")
    after: list[str] = option([], "Jobs that must have succeeded before it starts.", max_length=1000)
    name: str | None = option(None, "A name for lists and for MLflow; by default the script's.", max_length=200)
    env: dict[str, str] = option({}, "Variables for the script, as NAME=value. Their values are kept out of MLflow.")

    requirements: list[str] = option([], "Packages to install, as a list of pip requirements.")
    requirements_file: str | Path | None = option(None, "A requirements file to install.")
    include_patterns: list[str] = option([], "Globs of further files to take along, relative to the script.")
    exclude_patterns: list[str] = option([], "Globs of files to leave out, relative to the script.")
    worker_image: str | None = option(None, "A container image to run in; by default the job runs on the host.")
    mounts: list[str] = option([], "Host paths that its container needs, as a list such as ['/data:ro'].")
    service_port: int | None = option(None, "The port that it serves HTTP on; 0 for any free one.", ge=0, le=65535)
    storage: str | None = option(None, "A folder or fsspec URL for checkpoints and a copy of the artifacts.")

    workload_type: Literal["training", "finetuning", "inference"] = option(
        "training", "One of training, finetuning and inference: it selects the memory model."
    )
    model_architecture: dict[str, Any] = option({}, "Hints about the model, such as base_model=sdxl.")
    training_config: dict[str, Any] = option({}, "Hints about the loop, such as batch_size=8.")
    vram_gb: float | None = option(None, "GiB on each GPU, instead of the prediction.", gt=0, le=2**20)
    rehearse: bool | None = option(None, "Whether to size it by a rehearsal first; by default as the setting says.")
    gpu_count: int = option(1, "GPUs on each node; 0 for a CPU job.", ge=0, le=1024)
    num_nodes: int = option(1, "How many nodes to run on; more than one needs Slurm.", ge=1, le=2**16)
    gpu_type: list[str] = option([], "GPU models that will do, such as A100; by default any.")
    launch_ranks: bool | None = option(None, "Whether to start one process for each GPU; by default unless inference.")
    sm_percent: int | None = option(None, "The share of each GPU's compute, from 1 to 100.", ge=1, le=100)
    cpus: float | None = option(None, "CPU cores to reserve on each node.", gt=0, le=2**16)
    memory_request: str | None = option(None, "Host RAM to reserve on each node, such as '16Gi'.")
    memory_limit: str | None = option(None, "Host RAM above which the job is ended, such as '32Gi'.")

    priority: int = option(5, "A whole number from 1 to 10; higher goes first and may evict lower.", ge=1, le=10)
    preemptible: bool = option(True, "Whether other jobs may evict this one.")
    attach: bool = option(True, "Whether a Lightning or transformers Trainer gets Cumulus's callback by itself.")
    retries: int = option(0, "How often to run a failed script again, up to 100.", ge=0, le=100)
    time_limit: str | float | None = option(None, "The longest that it may run, such as '2h'; on Slurm, at a stretch.")

    array: int | None = option(None, "Run this many tasks, numbered by CUMULUS_TASK_INDEX.", ge=1, le=MOST_TASKS)
    sweep: dict[str, list[str]] = option({}, "One task for each combination of NAME=a,b, --flag=a,b or hydra.key=a,b.")
    max_concurrent: int | None = option(None, "The most tasks that may run at once.", ge=1, le=MOST_TASKS)

    @property
    def ram_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size("memory_limit", self.memory_limit)

    @property
    def ram_request_bytes(self) -> int:
        return 0 if self.memory_request is None else parse_size("memory_request", self.memory_request)

    @property
    def time_limit_seconds(self) -> float | None:
        return None if self.time_limit is None else parse_duration("time_limit", self.time_limit)

    def argv(self, python: str) -> list[str]:
        """Of a spec that has been submitted. A bare `python` is the job's own."""
        if not self.command:
            return [python, f"./{self.script}", *self.args]  # "./" keeps a name like -x.py from being an option.
        program, *words = list(self.command)
        return [python if program in ("python", "python3") else program, *words, *self.args]

    @property
    def starts_own_ranks(self) -> bool:
        """Such a command is started once on each node. Only a Python program can be told to be one rank of several."""
        if not self.command or self.launch_ranks is not None:
            return bool(self.command) and not self.launch_ranks
        program, *words = list(self.command)
        module = words[words.index("-m") + 1] if "-m" in words[:-1] else ""
        return not _PYTHON.fullmatch(Path(program).name) or module.startswith(_LAUNCHER_MODULES)

    @property
    def ranks_per_node(self) -> int:
        """The processes that Cumulus starts."""
        wanted = self.workload_type != "inference" if self.launch_ranks is None else self.launch_ranks
        return max(1, self.gpu_count) if wanted and not self.starts_own_ranks else 1

    @property
    def gpu_models(self) -> tuple[str, ...]:
        return tuple(name for names in self.gpu_type for part in names.split(",") if (name := part.strip()))

    @property
    def total_gpus(self) -> int:
        return self.gpu_count * self.num_nodes

    @property
    def is_array(self) -> bool:
        return self.array is not None or bool(self.sweep)

    def check(self) -> None:
        super().check()
        if self.script is None and not self.command:
            raise CumulusError("The option 'script' is missing. Give a Python file, or a command to run.")
        if self.script is not None and self.command:
            raise InputError("script", str(self.script), "is given together with command", "Leave one of the two out.")
        _ = self.time_limit_seconds
        if self.ram_request_bytes > (self.ram_limit_bytes or math.inf):
            problem = f"is above memory_limit {self.memory_limit!r}"
            raise InputError("memory_request", self.memory_request, problem, "Lower it, or raise the limit.")
        for name in ("vram_gb", "sm_percent", "gpu_type", "rehearse"):
            if self.gpu_count == 0 and (value := getattr(self, name)):
                raise InputError(name, value, "needs a GPU, but gpu_count is 0", "Leave one of the two out.")
        if self.rehearse and self.vram_gb is not None:
            raise InputError("vram_gb", self.vram_gb, "is given together with rehearse", "Leave one of the two out.")
        if self.max_concurrent and not self.is_array:
            raise InputError("max_concurrent", self.max_concurrent, "has no tasks to limit", "Give array or sweep.")
        if self.name is not None and (CONTROL_CHARACTER.search(self.name) or not self.name.strip()):
            raise InputError("name", self.name, "is empty or has control characters", "Use one line of text.")
        self._check_texts()
        self._check_sweep()

    def tasks(self) -> list[tuple["JobSpec", dict[str, str]]]:
        """Each task's own spec, and the swept values that made it. `array` repeats every combination."""
        tasks = []
        for values in itertools.product(*self.sweep.values()):
            point = dict(zip(self.sweep, values, strict=True))
            args = [*self.args, *(word for name, value in point.items() for word in _swept_words(name, value))]
            spec = replace(self, args=args, env={**self.env, **swept_variables(point)}, sweep={})
            tasks += [(spec, point)] * (self.array or 1)
        return tasks

    def _check_texts(self) -> None:
        for name, value in self.env.items():
            if not VARIABLE.fullmatch(name):
                shown = name.partition("=")[0]
                raise InputError("env name", shown, "is not a variable's name", "Use letters, digits and underscores.")
            if name == "CUDA_VISIBLE_DEVICES":
                raise InputError("env", name, "is set by Cumulus", "Use gpu_type, or the setting allowed_gpus.")
            if "\0" in value:
                raise InputError("env", name, "has a NUL character in its value", "Remove it.")
        for text in (
            str(self.script),
            *self.command,
            *self.args,
            *self.data,
            str(self.project),
            str(self.cwd),
            *self.sweep,
            *itertools.chain(*self.sweep.values()),
        ):
            if "\0" in text:
                raise InputError("argument", text, "has a NUL character", "Remove it.")

    def _check_sweep(self) -> None:
        for name, values in self.sweep.items():
            if not (name.startswith("-") or _OVERRIDE.fullmatch(name)):
                problem = "is not a flag, a variable or an override"
                raise InputError("sweep", name, problem, "Write '--lr', 'LEARNING_RATE' or 'model.lr'.")
            if not values:
                raise InputError("sweep", name, "has no values", "List at least one.")
        if (count := (self.array or 1) * math.prod(map(len, self.sweep.values()))) > MOST_TASKS:
            raise InputError("sweep", list(self.sweep), f"makes {count:,} tasks", f"Keep it to {MOST_TASKS:,}.")


def swept_variables(point: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in point.items() if VARIABLE.fullmatch(name)}


def _swept_words(name: str, value: str) -> list[str]:
    """An override that could be taken for a variable ends in "="."""
    if VARIABLE.fullmatch(name):
        return []
    return [name, value] if name.startswith("-") else [f"{name.removesuffix('=')}={value}"]
