"""This process's place among the ranks of a distributed run, as its launcher gives it."""

import os


def _under_srun() -> bool:
    # A batch script sees the task count of its whole allocation, even when it starts a single process.
    return "SLURM_STEP_NUM_TASKS" in os.environ


def global_rank() -> int:
    for name in ("RANK", *(["SLURM_PROCID"] if _under_srun() else []), "LOCAL_RANK"):
        if name in os.environ:
            return int(os.environ[name])
    return 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)


def launch_id() -> str | None:
    """Equal for the ranks of one launch, and different for launches that run at the same time."""
    if world_size() == 1:
        return None
    names = ("MASTER_ADDR", "MASTER_PORT") if "WORLD_SIZE" in os.environ else ("SLURM_JOB_ID", "SLURM_STEP_ID")
    return ":".join(os.environ.get(name, "") for name in names)
