"""Keeping a job's artifacts at its `storage` URL while it runs."""

import os
import threading

from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job

UPLOAD_SECONDS = 5.0


class StorageCopy:
    """Restores on entry, uploads in the background, and uploads once more on exit. Does nothing without `storage`."""

    def __init__(self, folder: JobFolder, job: Job, attempt: int, *, is_active: bool) -> None:
        self._folder, self._attempt = folder, attempt
        self._url = job.storage_url if is_active else None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="artifact upload")

    def __enter__(self) -> None:
        if self._url is None:
            return
        os.environ.update(self._folder.environment())  # The store's credentials are the submitter's.
        from cumulus.storage.checkpoints import CheckpointStore
        from cumulus_scheduler.artifacts.sync import ArtifactSync

        self._sync = ArtifactSync(self._folder.artifacts, f"{self._url}/artifacts")
        # An attempt that was given up may still run, on a machine that is cut off from all but the store.
        self._claims = CheckpointStore(f"{self._url}/attempts", attempt=self._attempt)
        self._try("restore")
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        if self._url is not None:
            self._stop.set()
            self._thread.join()
            self._try("upload")

    def _follow(self) -> None:
        while not self._stop.wait(UPLOAD_SECONDS):
            self._try("upload")

    def _try(self, action: str) -> None:
        try:
            if action == "upload":
                self._claims.check_not_superseded()
            elif self._attempt > 1:
                self._claims.claim()
            getattr(self._sync, action)()
        except Exception as error:  # Each store has its own kinds, and the job's own folder still has the files.
            self._folder.event_log(writer="storage").note(f"could not {action} the artifacts: {error}")
