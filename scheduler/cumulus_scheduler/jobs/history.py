"""Closing the loop: what an attempt measured goes into the history that the predictor learns from."""

import logging
from dataclasses import replace

from cumulus.errors import CumulusError
from cumulus.profiles.history import History
from cumulus.storage.home import Home
from cumulus.tracking.events import read_profiles
from cumulus_predictor.learning.refitting import refit_in_background
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job

logger = logging.getLogger("cumulus")


def learn_from(home: Home, folder: JobFolder, job: Job, attempt: int) -> None:
    """Safe to repeat. Only real GPUs teach, and a workload read from the running model is trusted over the hints."""
    if job.simulated or not job.spec.gpu_count:
        return
    try:
        profiles = [profile for profile in read_profiles(folder) if profile.attempt == attempt]
        if History(home.history).add(replace(item, workload=item.workload or job.workload) for item in profiles):
            refit_in_background(home)
    except (CumulusError, OSError) as error:
        logger.warning("The profiles of %s did not reach the history: %s", job.job_id, error)
