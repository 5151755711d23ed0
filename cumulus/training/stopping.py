"""Leaving after a signal, once the checkpoint is durable."""

import atexit
import logging
import signal
from typing import NoReturn

from cumulus.process.signals import ignore_all
from cumulus.runs.attempt import PREEMPTED_EXIT_CODE
from cumulus.runs.run import Run
from cumulus.training.requeue import requeue_slurm_job

logger = logging.getLogger("cumulus")


def close_stopped(run: Run, number: int) -> None:
    if number == signal.SIGINT:
        run.interrupt()
    else:
        run.record("preempted")
        run.close("preempted", "preempted")


def announce_stop(number: int, step: int | None, *, is_scheduled: bool, requeue: bool) -> None:
    """On the first rank. `step` is None if the last save failed."""
    saved = "The last save failed" if step is None else f"Saved step {step}"
    cause = "Interrupted" if number == signal.SIGINT else "Preempted"
    if is_scheduled:
        logger.warning("%s. %s.", cause, saved)
    elif cause == "Preempted" and requeue and requeue_slurm_job():
        logger.warning("%s. %s, and requeued the Slurm job.", cause, saved)
    else:
        logger.warning("%s. %s. Run the same command again to resume.", cause, saved)


def exit_stopped(number: int) -> NoReturn:
    """With an exception that a script's `except Exception` lets through."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt from None
    exit_preempted()


def exit_preempted() -> NoReturn:
    atexit.register(ignore_all)
    raise SystemExit(PREEMPTED_EXIT_CODE) from None
