"""`accelerate launch` in a job. It may be deep in a shell script, and takes no defaults from variables."""

import os
import sys
from argparse import Namespace
from functools import wraps
from typing import Any


def tell_launcher() -> None:
    """What its flags leave open comes from the job, ahead of its config file."""
    module: Any = sys.modules["accelerate.commands.launch"]
    launch = module.launch_command

    @wraps(launch)
    def launch_in_job(arguments: Namespace) -> object:
        for name, value in _of_the_job().items():
            if getattr(arguments, name, None) is None:
                setattr(arguments, name, value)
        return launch(arguments)

    module.launch_command = launch_in_job


def _of_the_job() -> dict[str, object]:
    if "PET_MASTER_PORT" not in os.environ:
        return {}
    values: dict[str, object] = {"main_process_port": int(os.environ["PET_MASTER_PORT"])}
    if (nodes := int(os.environ.get("PET_NNODES", "1"))) > 1:
        values |= {
            "main_process_ip": os.environ["PET_MASTER_ADDR"],
            "num_machines": nodes,
            "machine_rank": int(os.environ["PET_NODE_RANK"]),
            "num_processes": nodes * int(os.environ["PET_NPROC_PER_NODE"]),
        }
    return values
