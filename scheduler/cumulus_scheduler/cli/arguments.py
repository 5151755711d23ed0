"""What the job commands have in common."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from cumulus_scheduler.client import CumulusClient

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The id of a job, a task or an array.")]


def client() -> "CumulusClient":
    """Imported late, to keep `--help` and completion quick."""
    from cumulus_scheduler.client import CumulusClient

    return CumulusClient()
