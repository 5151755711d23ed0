"""Commands that look at jobs."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cumulus.errors import InputError
from cumulus.text.console import JsonFlag, print_json, printable
from cumulus.units import MIB, format_size
from cumulus_scheduler.cli.arguments import JobId, client
from cumulus_scheduler.jobs.reports import SIMULATED_NOTICE

if TYPE_CHECKING:
    from cumulus_scheduler.jobs.folder import Part

app = typer.Typer()

TIMEOUT_EXIT_CODE = 124
_RECENT_SECONDS = 24 * 3600
_MOMENTS_SHOWN = 30

Rank = Annotated[int, typer.Option(min=0, help="Whose output to show.")]


@app.command()
def jobs(
    all_jobs: Annotated[bool, typer.Option("--all", help="Include jobs that ended over a day ago.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the list and the GPUs on screen.")] = False,
    json: JsonFlag = False,
) -> None:
    """List jobs, and why each is where it is."""
    cumulus = client()
    since = 0.0 if all_jobs else time.time() - _RECENT_SECONDS
    if json:
        print_json([asdict(report) for report in cumulus.list_jobs(ended_since=since)])
        return
    from rich.console import Console, Group, RenderableType
    from rich.live import Live

    from cumulus_scheduler.jobs.views import jobs_view, members_view, nodes_view

    def everybody() -> list[RenderableType]:
        return ["", members_view(members)] if (members := cumulus.list_members()) else []

    console = Console()
    if not watch:
        console.print(Group(jobs_view(cumulus.list_jobs(ended_since=since, lost_work=False)), *everybody()))
        return
    with Live(console=console, auto_refresh=False) as screen:
        while True:
            reports = cumulus.list_jobs(ended_since=since, lost_work=False)
            reports.sort(key=lambda job: (job.status != "running", job.status.is_final, -(job.ended_at or 0)))
            view = Group(nodes_view(cumulus.list_nodes()), *everybody(), "", jobs_view(reports[: console.height]))
            screen.update(view, refresh=True)
            time.sleep(max(1.0, cumulus.poll_seconds))


@app.command()
def status(job_id: JobId, json: JsonFlag = False) -> None:
    """Show a job's state, any work that it lost, its predicted and measured memory, and its timeline."""
    from rich.console import Console

    from cumulus_scheduler.jobs.timeline import measured_peaks, read_timeline, stand_in_peaks
    from cumulus_scheduler.jobs.views import jobs_view

    cumulus = client()
    reports = cumulus.list_jobs(job_id)
    if reports[0].job_id != job_id:
        tasks = [asdict(report) for report in reports]
        summary = {"job_id": job_id, "status": cumulus.get_status(job_id), "tasks": tasks}
        print_json(summary) if json else Console().print(jobs_view(reports))
        if not json and (losers := [report for report in reports if report.lost_work]):
            count, example = f"{len(losers)} of {len(reports)} tasks", f"`cumulus status {losers[0].job_id}`"
            print(f"\n{count} restarted with no checkpoint. {example} tells what that lost.")
        return
    report, folder = reports[0], cumulus.folder(job_id, parts=["events"])
    job, measured, timeline = folder.job(), measured_peaks(folder), read_timeline(folder)
    stand_in = stand_in_peaks(folder)
    if json:
        details = {"sizing": job.sizing, "estimate": job.estimate, "measured": measured or None, "folder": folder.path}
        details["stand_in"] = stand_in or None
        print_json({**asdict(report), **details, "timeline": [asdict(moment) for moment in timeline]})
        return
    lines = {
        "job": f"{job_id} ({report.name}), priority {report.priority}",
        "status": f"{report.status}: {report.reason}",
        "attempts": f"{report.attempt}, of which {report.evictions} evicted",
        "lost work": report.lost_work and report.lost_work.summary,
        "": report.lost_work and report.lost_work.remedy,
        "asked for": job.sizing,
        "predicted": job.estimate and _memory(job.estimate),
        "measured": _memory(measured),
        "stand-in": stand_in and f"{_memory(stand_in)} (not measurements)",
        "folder": str(folder.path),
    }
    for label, text in lines.items():
        if text:
            print(f"{label:<10} {printable(text)}")
    print()
    for moment in timeline[-_MOMENTS_SHOWN:]:
        clock = time.strftime("%b %d %H:%M:%S", time.localtime(moment.time))
        print(f"{clock}  {moment.status or '':<10} {printable(moment.message)}")
    if report.simulated:
        print(f"\n{SIMULATED_NOTICE}")


@app.command()
def logs(
    job_id: JobId,
    rank: Rank = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    json: JsonFlag = False,
) -> None:
    """Print what a job has printed, in all its attempts."""
    log = _log_of(job_id, rank)
    if json:
        _print_as_json({"job_id": job_id, "rank": rank}, log)
    elif follow:
        _follow(job_id, log, ["logs"], lambda: None)
    else:
        _print_from(log, 0)


@app.command()
def tail(
    job_id: JobId,
    rank: Rank = 0,
    mirror: Annotated[
        Path | None, typer.Option(help="Where to mirror the artifacts. Default: .cumulus/jobs/JOB/artifacts.")
    ] = None,
) -> None:
    """Follow a job's output and mirror its artifacts until it ends, so that TensorBoard can read them live."""
    from cumulus_scheduler.artifacts import sync

    log = _log_of(job_id, rank)
    source = client().folder(job_id, parts=()).artifacts
    target = mirror or Path(".cumulus", "jobs", job_id, "artifacts")
    typer.echo(f"Artifacts are mirrored to {target}.", err=True)
    # In the user's home folder, the default target is the job's own folder.
    is_apart = source.resolve() != target.resolve()
    _follow(job_id, log, ["logs", "artifacts"], lambda: is_apart and sync.mirror(str(source), target))


@app.command()
def wait(
    job_id: JobId,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds after which to give up.")] = None,
    json: JsonFlag = False,
) -> None:
    """Wait for a job to end. Exits with 0 if it succeeded, 1 if it did not, and 124 at the timeout."""
    cumulus = client()
    try:
        final = cumulus.wait_for_completion(job_id, timeout)
    except TimeoutError as error:
        typer.echo(str(error), err=True)
        final = cumulus.get_status(job_id)
    print_json({"job_id": job_id, "status": final}) if json else print(final)
    raise typer.Exit(0 if final == "succeeded" else 1 if final.is_final else TIMEOUT_EXIT_CODE)


@app.command()
def results(
    job_id: JobId,
    file: Annotated[str | None, typer.Argument(help="Print the path of this file only.")] = None,
    to: Annotated[Path | None, typer.Option(help="Copy the files into this folder.")] = None,
    json: JsonFlag = False,
) -> None:
    """List the files that a job wrote, or copy them."""
    from cumulus_scheduler.jobs.results import result_files

    cumulus = client()
    if file is None:
        paths = result_files(cumulus.folder(cumulus.get_job(job_id).job_id))
    else:
        path = cumulus.get_results(job_id, file)
        paths = {path.name: path}
    if to is not None:
        paths = _copy_into(to, paths)
    if json:
        print_json({"job_id": job_id, "status": cumulus.get_status(job_id), "files": paths})
        return
    for path in paths.values():
        print(printable(str(path)))


def _copy_into(folder: Path, paths: dict[str, Path]) -> dict[str, Path]:
    for name in paths:
        if (folder / name).exists():
            raise InputError("--to", str(folder), f"has a {name} already", "Choose another folder.")
    for name, path in paths.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copytree(path, folder / name, symlinks=True) if path.is_dir() else shutil.copy2(path, folder / name)
    return {name: folder / name for name in paths}


def _memory(sizes: dict[str, int]) -> str:
    names = ("allocated", "reserved", "device")
    return ", ".join(f"{format_size(sizes[f'{name}_bytes'])} {name}" for name in names if f"{name}_bytes" in sizes)


def _log_of(job_id: str, rank: int) -> Path:
    cumulus = client()
    folder = cumulus.folder(cumulus.get_job(job_id).job_id, parts=["logs"])
    job = folder.job()
    if rank >= (count := job.spec.ranks_per_node * job.request.num_nodes):
        raise InputError("--rank", rank, "is not one of this job's", f"It has ranks 0 to {count - 1}.")
    return folder.log(rank)


def _follow(job_id: str, log: Path, parts: list["Part"], also: Callable[[], object]) -> None:
    cumulus, position, said, next_look = client(), 0, None, 0.0
    while True:
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + max(0.5, cumulus.poll_seconds)
            (report,) = cumulus.list_jobs(job_id, lost_work=False)
            cumulus.folder(job_id, parts=parts)
            also()
        position = _print_from(log, position)
        if report.status != "running" and said != (said := f"{report.status}: {printable(report.reason)}"):
            typer.echo(f"[{said}]", err=True)
        if report.status.is_final:
            return
        time.sleep(0.2)


def _print_as_json(fields: dict[str, object], log: Path) -> None:
    """With the log as `output`, piece by piece."""
    print(dumps({**fields, "output": ""}).removesuffix('"}'), end="")
    with suppress(FileNotFoundError), log.open(encoding="utf-8", errors="replace", newline="") as stream:
        while text := stream.read(MIB):
            print(dumps(text)[1:-1], end="")
    print('"}')


def _print_from(log: Path, position: int) -> int:
    if not log.exists():
        return position
    with log.open("rb") as stream:
        stream.seek(min(position, log.stat().st_size))  # It may have been cut.
        shutil.copyfileobj(stream, sys.stdout.buffer)
        sys.stdout.flush()
        return stream.tell()
