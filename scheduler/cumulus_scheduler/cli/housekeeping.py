"""Commands for what jobs and standalone runs leave on the disk."""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from cumulus.storage.home import Home
from cumulus.text.console import JsonFlag, print_json, printable
from cumulus.units import format_duration, format_size
from cumulus_scheduler.cli.arguments import client

app = typer.Typer()


@app.command()
def runs(json: JsonFlag = False) -> None:
    """List the checkpoints that scripts run outside the scheduler have left."""
    from rich.console import Console

    from cumulus.runs.standalone.kept import kept_runs
    from cumulus_scheduler.jobs.views import add_row, plain_table

    kept = kept_runs(Home.locate())
    if json:
        print_json([asdict(run) for run in kept])
        return
    if not kept:
        print("No run outside the scheduler has a checkpoint in CUMULUS_HOME.")
        return
    table = plain_table("SCRIPT", "STATE", "SAVED", "SIZE", "FOLDER")
    for run in kept:
        age = format_duration(max(0, time.time() - run.saved_at))
        add_row(table, run.script, run.state, f"{age} ago", format_size(run.size_bytes), str(run.folder))
    Console().print(table)
    spent = sum(run.spent_bytes for run in kept)
    advice = f" `cumulus clean --runs --older-than 0` frees {format_size(spent)}." if spent else ""
    print(f"{format_size(sum(run.size_bytes for run in kept))} in all.{advice}")


@app.command()
def clean(
    older_than: Annotated[str, typer.Option(help="How long ago they must have ended, such as 12h; 0 is all.")] = "30d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them, and delete nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Do not first send MLflow what it lacks of them.")] = False,
    runs: Annotated[
        bool, typer.Option("--runs", help="Instead of jobs, delete the checkpoints of finished standalone runs.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Delete old jobs with their results, logs and checkpoints. MLflow and the profile history keep theirs."""
    from cumulus.runs.standalone.kept import delete_spent
    from cumulus_scheduler.backends.cleanup import cutoff_for, standalone_notice

    verb = "Would delete" if dry_run else "Deleted"
    if runs:
        spent = delete_spent(Home.locate(), saved_before=cutoff_for(older_than), dry_run=dry_run)
        total = f"{verb} {format_size(sum(run.spent_bytes for run in spent))} of checkpoints."
        lines = [*(printable(run.folder) for run in spent), total]
        print_json([asdict(run) for run in spent]) if json else print(*lines, sep="\n")
        return
    job_ids = client().clean(older_than, dry_run=dry_run, force=force)
    if json:
        print_json(job_ids)
        return
    total = f"{verb} {len(job_ids)} {'job' if len(job_ids) == 1 else 'jobs'}."
    print(*job_ids, *filter(None, [total, standalone_notice(Home.locate())]), sep="\n")
