"""Finding a fit's run and its newest checkpoint."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from cumulus.runs.attempt import Attempt
from cumulus.runs.run import Run
from cumulus.runs.standalone.run import has_runs
from cumulus.runs.standalone.script import Script
from cumulus.storage.checkpoints import Checkpoint, CheckpointStore
from cumulus.training.fits import FoundFit, newest_in, store_names, store_prefix, unused_name, why_not_resumed
from cumulus.training.identity import describe_loader, digest, hyperparameters, layout
from cumulus.training.marks import FitMarks
from lightning_cumulus.options import Options

_STANDALONE_STORE = "fit"
_STORE_BY_ORDER = re.compile(r"fit-[0-9a-f]{8}")


class RunFinder:
    """Works on the first rank. The first release knew a fit by its order, so its checkpoints are found by that."""

    def __init__(self, options: Options, script: Script, marks: FitMarks, traits: Mapping[str, object]) -> None:
        self._options, self._script, self._marks, self._traits = options, script, marks, traits
        self._in_job = Attempt.from_environment() is not None
        self._passed_over: list[str] = []

    def open(self, *, model_layout: str, ckpt_path: str | None) -> tuple[Run, FoundFit]:
        """`model_layout` is empty until the module has built all its layers."""
        options, kind = self._options, str(self._marks.settings["module"])
        by_order, label = self._label(self._script.finished_fits[kind]), self._label(0)
        if not self._in_job and has_runs({"fit": by_order}, self._traits, options.checkpoint_dir):
            label = by_order

        def is_resumable(attempt: Attempt, finished: bool) -> bool:
            saved = CheckpointStore(f"{attempt.checkpoint_url}/{_STANDALONE_STORE}").committed()
            if not saved:
                return not finished
            is_same = self._is_same(saved[0], model_layout, is_in_order=label == by_order)
            return is_same and starts_from_same_place(saved[0].metadata, ckpt_path)

        run = Run(
            {"fit": label},
            self._traits,
            root=options.checkpoint_dir,
            resume=options.resume,
            alone=True,
            script=self._script,
            resumable=is_resumable,
        )
        try:
            name = self._store_in_job(run.attempt, model_layout, by_order) if self._in_job else _STANDALONE_STORE
            opened = FoundFit.claim(run, name)
            run.begin()
        except BaseException as error:
            run.fail(error)
            raise
        if opened.newest is None and self._passed_over:
            opened.say(self._passed_over[0])
        return run, opened

    def _label(self, order: int) -> list[object]:
        settings = self._marks.settings
        return [self._options.name or [settings["module"], order], settings["process"]]

    def _store_in_job(self, attempt: Attempt, model_layout: str, by_order: list[object]) -> str:
        prefix, first_release = store_prefix("fit", self._marks), f"fit-{digest(by_order)[:8]}"
        names = store_names(attempt.checkpoint_url, "fit")
        candidates = (name for name in names if name.startswith(prefix) or _STORE_BY_ORDER.fullmatch(name))
        saved = newest_in(attempt.checkpoint_url, candidates)
        for name, checkpoint in saved.items():
            if self._is_same(checkpoint, model_layout, is_in_order=name == first_release):
                return name
        if attempt.number > 1:
            for checkpoint in _left_by_earlier_attempts(attempt.checkpoint_url, attempt.number):
                self._is_same(checkpoint, model_layout, is_in_order=False)  # To tell the user what differs.
        return unused_name(prefix, saved)

    def _is_same(self, checkpoint: Checkpoint, model_layout: str, *, is_in_order: bool) -> bool:
        metadata = checkpoint.metadata
        is_finished, same_model = metadata["stage"] == "finished", model_layout in ("", metadata["layout"])
        if (saved := FitMarks.saved_in(metadata, checkpoint.location.url)) is None:
            return is_in_order and same_model
        differences = self._marks.differences(saved, finished=is_finished, in_job=self._in_job)
        if differences and saved.history == self._marks.history:
            self._passed_over.append(why_not_resumed(checkpoint, differences))
        return same_model and not differences


@cache
def _left_by_earlier_attempts(url: str, attempt: int) -> list[Checkpoint]:
    """Read once in an attempt, since a sweep may have thousands."""
    return list(newest_in(url, store_names(url, "fit")).values())


def traits_of(trainer: Any, loaders: Sequence[Any]) -> dict[str, object]:
    """They name a standalone run's folder. The names are those that the user is told when one differs."""
    module, datamodule = trainer.lightning_module, trainer.datamodule
    return {
        "parameter shapes": layout(module),
        "hyperparameters": digest(hyperparameters(module)),
        "DataModule": digest(datamodule and [type(datamodule), hyperparameters(datamodule)]),
        "loaders": [describe_loader(loader) for loader in loaders],
        "seed": os.environ.get("PL_GLOBAL_SEED"),
        "precision": trainer.precision,
        "gradient clipping": trainer.gradient_clip_val,
    }


def starts_from_same_place(metadata: Mapping[str, Any], ckpt_path: str | None) -> bool:
    """A `ckpt_path` that is new means another run, unless it is one that the interrupted run wrote itself."""
    if ckpt_path in (metadata["ckpt_path"], "last", "hpc"):
        return True
    folders = (f"{folder.rstrip(os.sep)}{os.sep}" for folder in metadata["own_folders"])
    return ckpt_path is not None and ckpt_path.startswith(tuple(folders))
