"""A checkpoint in the store: the Trainer's own folder, and beside it what each rank adds to it."""

import inspect
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import get_last_checkpoint

from cumulus.errors import CumulusError
from cumulus.process.patches import patched
from cumulus.storage.checkpoints import Checkpoint, CheckpointStore
from cumulus.storage.files import check_format
from cumulus.training.agreement import Ranks
from cumulus.training.state import packing

FORMAT_VERSION = 1
_STATE_FILE = "trainer_state.json"


@dataclass(frozen=True)
class Snapshot:
    """All that an evaluation changes. The weights and the optimizer are read from the Trainer when it is saved."""

    state: Any
    """A copy of its `TrainerState`."""
    own: torch.Tensor
    """This rank's, packed."""
    stage: str


class TrainerFiles:
    def __init__(self, trainer: Any, store: CheckpointStore, ranks: Ranks, scratch: Path) -> None:
        """The Trainer knows only folders, so `scratch` holds a checkpoint on its way to or from a URL."""
        self._trainer, self._store, self._ranks, self._scratch = trainer, store, ranks, scratch

    def commit(self, take: Callable[[], Snapshot], metadata: dict[str, Any]) -> None:
        """All ranks call this, and if it fails on one it raises on all."""
        name = self._ranks.from_first(self._store.next_name)
        folder = (self._store.location / name).local_path or self._scratch / name
        problem = None
        try:
            self._write(snapshot := take(), folder)
            metadata = {**metadata, "stage": snapshot.stage, "step": snapshot.state.global_step}
        except Exception as error:  # Each library that writes a part has errors of its own.
            problem = str(error) or repr(error)
        problems = self._ranks.gather(problem)
        self._ranks.from_first(partial(self._finish, name, folder, problems, metadata))

    def open(self, checkpoint: Checkpoint) -> tuple[Path, dict[str, Any] | None]:
        """The folder for the Trainer, and this rank's own state unless the number of ranks has changed."""
        check_format(checkpoint.metadata["format_version"], FORMAT_VERSION, checkpoint.location.url)
        folder = checkpoint.location.local_path or self._ranks.from_first(partial(self._download, checkpoint))
        own = None
        if checkpoint.metadata["ranks"] == self._ranks.size:
            packed = torch.load(self._own_file(folder), weights_only=True)
            own = packing.unpack(packed, trusted=True, device=self._trainer.args.device)
        return folder / f"checkpoint-{checkpoint.metadata['step']}", own

    def close(self) -> None:
        if self._ranks.is_first:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _own_file(self, folder: Path) -> Path:
        return folder / f"rank-{self._ranks.rank}.pt"

    def _write(self, snapshot: Snapshot, folder: Path) -> None:
        trainer, state = self._trainer, snapshot.state
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        with ExitStack() as stack:
            stack.enter_context(patched(trainer, "_get_output_dir", lambda *_, **__: str(folder)))
            stack.enter_context(patched(trainer, "store_flos", lambda _: None))
            stack.enter_context(_with_values(trainer, state=state))
            stack.enter_context(_with_values(trainer.args, save_only_model=False, push_to_hub=False))
            # The Trainer would take this checkpoint for the best model, which must outlast it.
            stack.enter_context(_with_values(state, best_global_step=None))
            if _renames_weights(model):
                stack.enter_context(patched(model, "save_pretrained", _under_the_models_names))
            trainer._save_checkpoint(trainer.model_wrapped, None)
        if trainer.args.should_save:
            state.save_to_json(folder / f"checkpoint-{state.global_step}" / _STATE_FILE)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(snapshot.own, self._own_file(folder))

    def _finish(self, name: str, folder: Path, problems: list[str | None], metadata: dict[str, Any]) -> None:
        try:
            if problem := next(filter(None, problems), None):
                raise CumulusError(problem)
            if not (folder / f"rank-{self._ranks.size - 1}.pt").exists():
                raise CumulusError(f"the ranks do not share {folder.parent}")
            files = self._store.take_files(name, folder)
        except Exception:
            self._store.discard(name)
            raise
        finally:
            shutil.rmtree(self._scratch / name, ignore_errors=True)
        self._store.commit(name, files, {"format_version": FORMAT_VERSION, "ranks": self._ranks.size, **metadata})

    def _download(self, checkpoint: Checkpoint) -> Path:
        folder = self._scratch / checkpoint.location.name
        for file in checkpoint.files:
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            with checkpoint.open(file.name) as source, (folder / file.name).open("wb") as target:
                shutil.copyfileobj(source, target)
        return folder


def scripts_checkpoint(given: Any, output_dir: str) -> str | None:
    """The folder that this value of `resume_from_checkpoint` stands for."""
    if given is True:
        return get_last_checkpoint(output_dir) if Path(output_dir).is_dir() else None
    return os.fspath(given) if given else None


def step_of(folder: str | None) -> int:
    """-1 unless it is whole. The Trainer writes its state last."""
    with suppress(OSError, ValueError, KeyError):
        if folder is not None:
            return int(json.loads(Path(folder, _STATE_FILE).read_bytes())["global_step"])
    return -1


def _renames_weights(model: Any) -> bool:
    """Some models are saved under their first release's names, and the Trainer then loads only a part of them."""
    save = getattr(model, "save_pretrained", None)
    return save is not None and "save_original_format" in inspect.signature(save).parameters


def _under_the_models_names(save: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return save(*arguments, **{**options, "save_original_format": False})


@contextmanager
def _with_values(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
