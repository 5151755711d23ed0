"""Commands that change jobs."""

from typing import Annotated

import typer

from cumulus.text.console import JsonFlag, print_json
from cumulus_scheduler.cli.arguments import JobId, client

app = typer.Typer()


@app.command()
def cancel(
    job_ids: Annotated[list[str], typer.Argument(metavar="JOB...", help="Ids of jobs, tasks or arrays.")],
    wait: Annotated[bool, typer.Option(help="Return only when their processes are gone.")] = True,
    json: JsonFlag = False,
) -> None:
    """End jobs. A running one is signalled, and killed after its grace time."""
    cumulus = client()
    for job_id in job_ids:
        cumulus.list_jobs(job_id)  # A mistyped id should cancel nothing.
    for job_id in job_ids:
        cumulus.cancel(job_id, wait=False)
    look = cumulus.wait_for_completion if wait else cumulus.get_status
    statuses = [{"job_id": job_id, "status": look(job_id)} for job_id in job_ids]
    print_json(statuses) if json else print("\n".join("{job_id} {status}".format(**entry) for entry in statuses))


@app.command()
def hold(job_id: JobId) -> None:
    """Keep a job from running until it is released. A running one is evicted first."""
    cumulus = client()
    cumulus.hold(job_id)
    running = [job.job_id for job in cumulus.list_jobs(job_id) if job.status == "running"]
    if running and not cumulus.folder(running[0], parts=()).job().spec.preemptible:
        typer.echo("It is not preemptible, so what is running goes on. `cumulus cancel` ends it.", err=True)


@app.command()
def release(job_id: JobId) -> None:
    """Let a held job run."""
    client().release(job_id)


@app.command()
def priority(job_id: JobId, priority: Annotated[int, typer.Argument(help="From 1 to 10.")]) -> None:
    """Change a job's priority."""
    client().set_priority(job_id, priority)
