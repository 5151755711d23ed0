"""`job.artifacts`: results that a script hands over while it runs."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cumulus.errors import InputError
from cumulus.runs.attempt import Attempt
from cumulus.storage import snapshot
from cumulus.storage.files import inside, replacing

_STEP_KEYS = ("step", "global_step", "epoch")


class Artifacts:
    """Files in the run's artifacts folder, which also go to MLflow. Each appears whole or not at all.

    A name may have slashes. The extension is added unless the name has it already.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._curves = attempt.events
        self.path = attempt.folder.artifacts

    def upload_metrics(self, metrics: Mapping[str, Any], name: str = "metrics") -> Path:
        """Write `name`.json, and log the numbers in it against its `step`, `global_step` or `epoch`."""
        if not isinstance(metrics, Mapping):
            raise InputError("metrics", metrics, "is not a dictionary", "Pass names and values: {'loss': 0.3}.")
        path = self._file(name, ".json")
        with replacing(path) as stream:
            stream.write(json.dumps({str(key): value for key, value in metrics.items()}, default=_plain).encode())
        numbers = {}
        for key, value in metrics.items():
            if not isinstance(value, str):
                with suppress(TypeError, ValueError, RuntimeError):
                    numbers[key] = float(_plain(value) if hasattr(value, "tolist") else value)
        step = next((int(numbers[key]) for key in _STEP_KEYS if key in numbers), 0)
        self._curves.metrics(numbers, step)
        return self._announce(path)

    def upload_model(self, state_dict: Any, name: str = "model") -> Path:
        """Write `name`.pt with its tensors on the CPU, so that it loads on any machine."""
        path = self._file(name, ".pt")
        with replacing(path) as stream:
            snapshot.dump(snapshot.snapshot(state_dict, "state_dict"), stream, snapshot.serializer())
        return self._announce(path)

    def upload_file(self, path: "str | os.PathLike[str]", name: str | None = None) -> Path:
        source = Path(path)
        if not source.is_file():
            raise InputError("path", str(path), "is not a file", "Write the file first, then upload it.")
        return self._announce(_copy(source, self._file(name or source.name, "")))

    def upload_directory(self, path: "str | os.PathLike[str]", name: str | None = None) -> Path:
        source = Path(path).resolve()
        if not source.is_dir():
            raise InputError("path", str(path), "is not a folder", "Write the folder first, then upload it.")
        target = self._file(name or source.name, "")
        for file in sorted(source.rglob("*")):
            if file.is_file() and not file.is_relative_to(target.resolve()):
                _copy(file, target / file.relative_to(source))
        return self._announce(target)

    def _file(self, name: str, suffix: str) -> Path:
        path = inside(self.path, name, "artifact name")
        return path if path.name.endswith(suffix) else path.with_name(path.name + suffix)

    def _announce(self, path: Path) -> Path:
        self._attempt.events.artifact(path.relative_to(self.path).as_posix())
        return path


def _copy(source: Path, target: Path) -> Path:
    with source.open("rb") as reading, replacing(target) as writing:
        shutil.copyfileobj(reading, writing)
    return target


def _plain(value: Any) -> Any:
    """Tensors and NumPy values as numbers or lists, and anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
