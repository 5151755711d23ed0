"""A backend whose jobs write where the client cannot look, as on another machine. It is a scheduler in another home."""

import shutil

from cumulus.storage.home import Home
from cumulus_scheduler.backends.local.backend import LocalBackend
from cumulus_scheduler.jobs.arrays import write_tasks
from cumulus_scheduler.jobs.folder import JobFolder


def far_home(home):
    return Home(home.root.with_name("far home"))


class Elsewhere(LocalBackend):
    title = "another machine"
    supports = frozenset()

    def __init__(self, home, settings):
        super().__init__(far_home(home), settings)
        self._near = home

    def enqueue(self, jobs):
        write_tasks(self._near, [job.job_id for job in jobs])
        for job in jobs:
            shutil.copytree(self._near.jobs / job.job_id, self._home.jobs / job.job_id, symlinks=True)
        super().enqueue(jobs)

    def fetch(self, job_id, parts):
        near, far = JobFolder.of(self._near, job_id), JobFolder.of(self._home, job_id)
        for part in parts:
            if (far.path / part).exists():
                shutil.copytree(far.path / part, near.path / part, dirs_exist_ok=True)
        return near

    def forget(self, job_ids):
        for job_id in job_ids:
            shutil.rmtree(self._home.jobs / job_id)
        super().forget(job_ids)
