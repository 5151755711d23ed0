"""What a pool cannot do, said at submit."""

import logging
from collections.abc import Sequence

from cumulus.errors import InputError
from cumulus_scheduler import placement
from cumulus_scheduler.backends.pool.board import PoolBoard
from cumulus_scheduler.backends.pool.offer import as_node
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.spec import JobSpec

logger = logging.getLogger("cumulus")


def check_travel(spec: JobSpec) -> None:
    if spec.storage and ("://" not in spec.storage or spec.storage.startswith("file:")):
        fix = "Leave it out, since the head keeps checkpoints and artifacts, or give a URL such as s3://bucket/runs."
        raise InputError("storage", spec.storage, "is a folder of this machine, which the pool's workers lack", fix)
    if local := [line for line in spec.requirements if "file://" in line and "git+" not in line]:
        fix = "Name a package, a URL or a git repository. Your project's own code is taken along as it is."
        raise InputError("requirement", local[0], "lies on this machine, where the pool's workers cannot get it", fix)
    if paths := [*spec.data, *(path for path in spec.mounts if path not in spec.data)]:
        logger.warning("%s does not travel. Every worker must have it at that path.", ", ".join(paths))


def check_size(jobs: Sequence[Job], board: PoolBoard) -> None:
    """While no worker has joined, any size is taken."""
    spec, nodes = jobs[0].spec, list(map(as_node, board.nodes))
    if spec.worker_image and nodes and not (nodes := [node for node in nodes if node.name in board.running_images]):
        fix = "Install Podman, Docker or Apptainer on one that is not confined, or leave worker_image out."
        raise InputError("worker_image", spec.worker_image, "needs a container runtime, and no worker has one", fix)
    for job in {job.request: job for job in jobs}.values():
        if nodes and not any(node.could_host(job.request) for node in nodes):
            reason = f"it asks for {job.sizing}. {placement.refusal(nodes, job.request)}".rstrip(". ")
            raise InputError(
                "job", job.name, f"can never run in this pool: {reason}", "`cumulus nodes` shows what there is."
            )
