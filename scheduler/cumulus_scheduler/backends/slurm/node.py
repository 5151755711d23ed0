"""The supervisor's process on one node of an allocation: `python -m ... JOB_FOLDER ATTEMPT PORT`."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from cumulus_scheduler.backends.slurm import endings
from cumulus_scheduler.backends.slurm.ledger import Ledger
from cumulus_scheduler.backends.slurm.preparation import as_prepared
from cumulus_scheduler.jobs.attempts import Exit, Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.supervision.supervisor import Supervisor

# These describe the supervisors, one to a node. Lightning and others would take them for the script's ranks.
_TASK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_TASKS_PER_NODE"),
    *("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "PMI_", "PMIX_"),
)


class _OnThisNode(JobFolder):
    """The job as the login node prepared it, and as Slurm and the set-up lines have left the environment."""

    def job(self) -> Job:
        job, plan = super().job(), Ledger(self).plan()
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            if (prefix := os.environ.get(variable)) and prefix != plan.environment.get(variable):
                job = replace(job, python=f"{prefix}/bin/python")
                break
        return as_prepared(job, plan)

    def environment(self) -> dict[str, str]:
        submitted = super().environment()
        ours = {name: value for name, value in os.environ.items() if not name.startswith(_TASK_VARIABLES)}
        return {**ours, **{name: submitted[name] for name in super().job().env_names}}


def main(path: str, attempt: str, port: str) -> None:
    ledger = Ledger(_OnThisNode(Path(path)))
    entry = ledger.read()
    if entry.status != "running" or entry.attempt != int(attempt) or entry.ticket is None:
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if entry.request.gpu_count else ""
    launch = Launch(
        attempt=entry.attempt,
        gpu_ids=visible.split(",") if visible else [str(index) for index in range(entry.request.gpu_count)],
        share_bytes=entry.ticket.share_bytes,
        is_capped=entry.ticket.is_capped,
        node_rank=entry.nodes.index(os.environ["SLURMD_NODENAME"]),
        num_nodes=len(entry.nodes),
        # Where srun runs, as this node reaches it. A node's name in Slurm need not be a host name.
        master_address=os.environ["SLURM_LAUNCH_NODE_IPADDR"],
        master_port=int(port),
    )
    nodes = endings.node_files(ledger, entry)
    nodes[launch.node_rank].write_launch(launch)
    exit: Exit | None
    if entry.ticket.shards and len(launch.gpu_ids) > 1:
        # The site lets shards span, and did not yet when the job was submitted. No one GPU has the job's share.
        exit = Exit("lost", f"Slurm spread its shards over {len(launch.gpu_ids)} GPUs")
        ledger.change(lambda now: replace(now, is_outdated=True) if now.attempt == entry.attempt else None)
        nodes[launch.node_rank].write_exit(exit)
    else:
        exit = Supervisor(ledger.folder, launch).run()
    if exit is not None and exit.kind != "succeeded":
        endings.stop_nodes(nodes)


if __name__ == "__main__":
    main(*sys.argv[1:])
