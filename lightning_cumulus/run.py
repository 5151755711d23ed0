"""Finding a fit's run and its newest checkpoint."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cumulus.runs.attempt import Attempt
from cumulus.runs.run import Run
from cumulus.runs.standalone.script import Script
from cumulus.storage.checkpoints import Checkpoint, CheckpointStore
from cumulus.training.identity import describe_loader, digest, hyperparameters, layout
from lightning_cumulus.options import Options

_STANDALONE_STORE = "fit"


@dataclass(frozen=True)
class Opened:
    """What the first rank tells the others."""

    attempt: Attempt
    store_name: str
    newest: Checkpoint | None
    is_scheduled: bool


def open_run(
    options: Options,
    script: Script,
    label: list[object],
    traits: Mapping[str, object],
    continues: Callable[[dict[str, Any]], bool],
) -> tuple[Run, Opened]:
    """On the first rank. `label` tells a script's fits apart. `continues` judges an earlier run's newest metadata."""

    def is_resumable(attempt: Attempt, finished: bool) -> bool:
        saved = CheckpointStore(f"{attempt.checkpoint_url}/{_STANDALONE_STORE}").committed()
        return continues(saved[0].metadata) if saved else not finished

    root, resume = options.checkpoint_dir, options.resume
    run = Run({"fit": label}, traits, root=root, resume=resume, alone=True, script=script, resumable=is_resumable)
    name = f"fit-{digest(label)[:8]}" if run.is_scheduled else _STANDALONE_STORE
    try:
        store = run.attempt.checkpoints(name, keep=options.keep_last)
        store.claim()
        opened = Opened(replace(run.attempt), name, store.latest(), run.is_scheduled)
        run.begin()
    except BaseException as error:
        run.fail(error)
        raise
    return run, opened


def traits_of(trainer: Any, loaders: Sequence[Any]) -> dict[str, object]:
    """By the names that the user is told when one differs."""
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
