"""Sizes the tasks of a submission by rehearsal: in a copy of their code, and started as their first rank will be."""

import hashlib
import json
import logging
import os
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cumulus import __version__
from cumulus.errors import CumulusError
from cumulus.runs.attempt import Attempt
from cumulus.storage.files import read_as, write_record
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.text.console import printable
from cumulus.tracking.secrets import redacted, secrets_among
from cumulus_predictor import Rehearsal, RehearsalError, rehearse
from cumulus_predictor.catalogue.gpus import GpuModel, find_gpu
from cumulus_predictor.experience.repeats import was_measured
from cumulus_predictor.rehearsal.result import restored
from cumulus_scheduler.backends.interface import Backend
from cumulus_scheduler.environments.requirements import ensure_environment, is_satisfied
from cumulus_scheduler.jobs.attempts import Launch
from cumulus_scheduler.jobs.settings import SharedSettings
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.submit.bundling.code import Bundle
from cumulus_scheduler.submit.program import name_of
from cumulus_scheduler.supervision.commands import launcher_variables, search_paths

FORMAT_VERSION = 1
MOST_REHEARSALS = 20

_LONGEST_REASON = 400
# They differ from one terminal to the next. Any other variable may be one that the script takes its batch size from.
_OF_THE_TERMINAL = re.compile(r"_|(OLD)?PWD|SHLVL|DISPLAY|WINDOW(ID)?|TERM|(TERM_|SSH_|TMUX|XDG_SESSION|VSCODE_)\w*")
# As on a node, an environment that the lines activate brings its own Python.
_AFTER_SETUP = """set -e; cumulus_venv=$VIRTUAL_ENV cumulus_conda=$CONDA_PREFIX cumulus_words=("$@"); set --
{lines}
[[ ${{cumulus_words[0]}} == */python* ]] || exec "${{cumulus_words[@]}}"
[[ -z $CONDA_PREFIX || $CONDA_PREFIX == "$cumulus_conda" ]] || cumulus_words[0]=$CONDA_PREFIX/bin/python
[[ -z $VIRTUAL_ENV || $VIRTUAL_ENV == "$cumulus_venv" ]] || cumulus_words[0]=$VIRTUAL_ENV/bin/python
exec "${{cumulus_words[@]}}"
"""

logger = logging.getLogger("cumulus")


class Rehearser:
    def __init__(
        self, bundle: Bundle, home: Home, settings: SharedSettings, backend: Backend, setup: list[str]
    ) -> None:
        self._bundle, self._home, self._settings, self._backend = bundle, home, settings, backend
        self._setup, self._count = "\n".join(setup), 0

    def size(self, task: JobSpec, fingerprint: str) -> Rehearsal | str | None:
        """The estimate, or else in one line why there is none. None if the task has been measured, and needs none."""
        if was_measured(fingerprint, self._home):
            return None
        try:
            return self._size(task, fingerprint)
        except (CumulusError, OSError) as error:
            reason, secrets = str(error), secrets_among(task.env.values())
            if isinstance(error, RehearsalError) and error.output:
                logger.warning("%s", redacted(reason, secrets))
                reason = f"{error.reason} {error.last_words}"
            return printable(redacted(reason, secrets))[:_LONGEST_REASON].rstrip(". ")

    def _size(self, task: JobSpec, fingerprint: str) -> Rehearsal:
        if task.worker_image:
            raise CumulusError("it runs in an image, and a rehearsal runs on the host")
        if task.service_port is not None:
            raise CumulusError("its memory depends on requests, which a rehearsal does not send")
        gpus = self._candidates(task)
        # Older GPUs lack the kernels that save memory.
        gpu = min(gpus, key=lambda gpu: (gpu.capability, -gpu.memory_mib), default=None)
        command = self._command(task)
        path = self._home.cache / "rehearsals" / f"{_key(task, fingerprint, command, gpu)}.json"
        if (result := _cached(path)) is None:
            result = self._rehearse(task, fingerprint, command, gpu)
            if not result.is_complete:
                raise CumulusError(result.notes[0])
            write_record(path, result.to_dict(), FORMAT_VERSION)
        if result.was_stopped and not result.steps and task.workload_type != "inference":
            raise CumulusError("it did not begin to train. If it never does, set workload_type to inference")
        larger_context = max(other.context_bytes - gpu.context_bytes for other in gpus) if gpu else 0
        if (task.array or 1) > 1:
            note = "Task 0 stands for the whole array. If their sizes differ by index, use a sweep or vram_gb."
            result = replace(result, notes=(*result.notes, note))
        return replace(result, required_bytes=result.required_bytes + larger_context)

    def _rehearse(self, task: JobSpec, fingerprint: str, command: list[str], gpu: GpuModel | None) -> Rehearsal:
        if (count := self._count) >= MOST_REHEARSALS:
            raise CumulusError(f"one submission rehearses at most {MOST_REHEARSALS} different tasks")
        self._count = count + 1
        logger.warning("Rehearsing %s on a stand-in GPU.", printable(task.script or name_of(task)))
        with tempfile.TemporaryDirectory(prefix="cumulus-job-") as name:
            folder = RunFolder(Path(name))
            self._bundle.copy_to(folder.path / "work")
            folder.artifacts.mkdir()
            attempt = Attempt(folder=folder, number=1, checkpoint_url=str(folder.checkpoints))
            # A launcher starts the ranks of all nodes here, as if they were one.
            count = task.total_gpus if task.starts_own_ranks else task.gpu_count
            ranks = launcher_variables(count, Launch(attempt=1)) if task.starts_own_ranks else _first_rank(task)
            variables = {**task.env, **attempt.to_environment(), **ranks, "CUMULUS_TASK_INDEX": "0"}
            variables |= search_paths(task, self._python(task), {**os.environ, **variables})
            if self._bundle.is_project:
                variables["CUMULUS_SNAPSHOT_OF"] = str(self._bundle.root)
            return rehearse(
                [f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(count)))}", *command],
                gpu=gpu and gpu.name,
                gpu_count=count,
                cwd=folder.path / "work" / self._bundle.start,
                env=variables,
                time_limit=self._settings.rehearsal_time_limit,
                home=self._home,
                fingerprint=fingerprint,
            )

    @cached_property
    def _present(self) -> set[GpuModel]:
        return {model for node in self._backend.nodes() for gpu in node.gpus if (model := find_gpu(gpu.model))}

    def _candidates(self, task: JobSpec) -> set[GpuModel]:
        """The models that it may land on, as far as the catalogue knows them."""
        named = {gpu for name in task.gpu_models if (gpu := find_gpu(name))}
        alike = {gpu for gpu in self._present if any(gpu.capability == other.capability for other in named)}
        return alike or named or self._present

    def _python(self, task: JobSpec) -> str:
        lines = task.requirements
        return sys.executable if is_satisfied(lines) else str(ensure_environment(lines, self._home.cache))

    def _command(self, task: JobSpec) -> list[str]:
        words = task.argv(self._python(task))
        return ["bash", "-c", _AFTER_SETUP.format(lines=self._setup), "setup", *words] if self._setup else words


def _first_rank(task: JobSpec) -> dict[str, str]:
    if (ranks := task.ranks_per_node * task.num_nodes) == 1:
        return {}
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"), "0"),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(task.ranks_per_node),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "rehearsal",
    }


def _key(task: JobSpec, fingerprint: str, command: list[str], gpu: GpuModel | None) -> str:
    """It changes with the job, its variables, the installed packages and the files that its arguments name."""
    variables = {name: value for name, value in os.environ.items() if not _OF_THE_TERMINAL.fullmatch(name)}
    outside = [word.rpartition("=")[2] for word in (*task.args, *task.env.values())]
    stamps: dict[str, Any] = {}
    for path in (*filter(os.path.isabs, outside), *(entry for entry in sys.path if entry.endswith("-packages"))):
        with suppress(OSError):
            stamps[path] = Path(path).stat().st_mtime_ns
    parts = [__version__, fingerprint, command, task.ranks_per_node, gpu and gpu.name, variables, stamps]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _cached(path: Path) -> Rehearsal | None:
    with suppress(CumulusError):  # It is made again.
        return read_as(restored, path, FORMAT_VERSION)
    return None
