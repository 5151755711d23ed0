"""Which code a run ran, in the tags that MLflow's UI shows."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

SOURCE_PREFIX = "mlflow.source."
GIT_PREFIX = "mlflow.source.git."
_PATIENCE_SECONDS = 10


def source_tags(name: str) -> dict[str, str]:
    return {"mlflow.source.name": name, "mlflow.source.type": "LOCAL"}


def git_tags(folder: Path, code: Iterable[Path]) -> dict[str, str]:
    """Nothing outside a repository. It is dirty if a tracked file has changed, or if some of `code` is untracked."""
    try:
        root, commit, branch = _git(folder, "rev-parse", "--show-toplevel", "HEAD", "--abbrev-ref", "HEAD").splitlines()
        changes = _git(folder, "status", "--porcelain", "-z", "--untracked-files=normal").split("\0")[:-1]
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    untracked = [Path(root, change[3:]) for change in changes if change.startswith("??")]
    is_dirty = len(untracked) < len(changes) or _is_any_within(code, set(untracked))
    return {f"{GIT_PREFIX}commit": commit, f"{GIT_PREFIX}branch": branch, f"{GIT_PREFIX}dirty": str(is_dirty).lower()}


def _is_any_within(files: Iterable[Path], paths: set[Path]) -> bool:
    return bool(paths) and any(not paths.isdisjoint((file, *file.parents)) for file in map(Path.resolve, files))


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS, check=True
    )
    return os.fsdecode(result.stdout)
