"""The run that a fit belongs to: a scheduled job, or a standalone run that is found again by its command."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cumulus.attempt import Attempt
from cumulus.checkpoints import Checkpoint, CheckpointStore
from cumulus.standalone.run import StandaloneRun
from cumulus.standalone.script import Script
from cumulus.tracking.events import Status
from lightning_cumulus.identity import digest
from lightning_cumulus.options import Options

_STANDALONE_STORE = "fit"


@dataclass(frozen=True)
class Opened:
    """What the first rank tells the others."""

    attempt: Attempt
    store_name: str
    newest: Checkpoint | None
    is_scheduled: bool


class Run:
    """Exists on the first rank only."""

    def __init__(
        self,
        options: Options,
        script: Script,
        label: list[object],
        identity: Mapping[str, object],
        continues: Callable[[dict[str, Any]], bool],
    ) -> None:
        """`label` tells the fits of one script apart. `continues` judges an earlier run's newest metadata."""
        self._continues = continues
        self._standalone: StandaloneRun | None = None
        # Within a job the code and arguments are fixed, and a hyperparameter that changes is a time stamp or the like.
        if (attempt := Attempt.from_environment()) is not None:
            name = f"fit-{digest(label)[:8]}"
            if options.checkpoint_dir is not None:
                attempt = attempt.with_checkpoints_under(options.checkpoint_dir)
        else:
            self._standalone = StandaloneRun(
                {"fit": label},
                identity,
                root=options.checkpoint_dir,
                resume=options.resume,
                alone=True,
                script=script,
                resumable=self._is_resumable,
            )
            attempt, name = self._standalone.attempt, _STANDALONE_STORE
        try:
            store = attempt.checkpoints(name, keep=options.keep_last)
            store.claim()
            self.opened = Opened(replace(attempt), name, store.latest(), is_scheduled=self._standalone is None)
            attempt.clear_outcome()
            if self._standalone is not None:
                self._standalone.begin()
        except BaseException as error:
            self.close("failed", f"failed with {type(error).__name__}")
            raise

    def close(self, status: Status, message: str) -> None:
        if self._standalone is not None:
            self._standalone.close(status, message)

    def _is_resumable(self, attempt: Attempt, finished: bool) -> bool:
        saved = CheckpointStore(f"{attempt.checkpoint_url}/{_STANDALONE_STORE}").committed()
        return self._continues(saved[0].metadata) if saved else not finished


def starts_from_same_place(metadata: Mapping[str, Any], ckpt_path: str | None) -> bool:
    """A `ckpt_path` that is new means another run, unless it is one that the interrupted run wrote itself."""
    if ckpt_path in (metadata["ckpt_path"], "last", "hpc"):
        return True
    folders = (f"{folder.rstrip(os.sep)}{os.sep}" for folder in metadata["own_folders"])
    return ckpt_path is not None and ckpt_path.startswith(tuple(folders))
