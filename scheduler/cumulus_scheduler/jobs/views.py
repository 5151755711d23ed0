"""Jobs and GPUs drawn for a terminal. Every cell is `Text`, so nothing that a job prints is read as markup."""

import time
from collections.abc import Iterable, Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from cumulus.text.console import printable
from cumulus.units import format_duration, format_size
from cumulus_scheduler.jobs.reports import SIMULATED_NOTICE, GpuReport, JobReport, MemberReport, NodeReport

STATUS_STYLES = {
    "pending": "yellow",
    "running": "cyan",
    "preempted": "magenta",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "dim",
}
_BAR_CELLS = 24
_LEGEND = "█ used   ▒ reserved   ▓ other people   · free"


def plain_table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        # Only the last column gives way in a narrow terminal: an id that is cut short cannot be copied.
        table.add_column(column, no_wrap=column != columns[-1], overflow="fold")
    return table


def add_row(table: Table, *cells: str | Text) -> None:
    table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in cells))


def jobs_view(reports: Sequence[JobReport]) -> Group:
    if not reports:
        return Group(Text("No jobs. `cumulus jobs --all` includes older ones."))
    table = plain_table("JOB", "NAME", "STATUS", "PRI", "VRAM", "TIME", "WHY")
    for job in reports:
        since = job.submitted_at if job.status == "pending" else job.started_at or job.submitted_at
        name = Text(printable(job.name))
        name.truncate(20, overflow="ellipsis")
        add_row(
            table,
            job.job_id,
            name,
            Text("held" if job.held and job.status == "pending" else job.status.value, STATUS_STYLES[job.status]),
            str(job.priority),
            format_size(job.vram_bytes) if job.vram_bytes else "-",
            format_duration((job.ended_at or time.time()) - since),
            job.reason,
        )
    return Group(table, *_notice(job.simulated for job in reports))


def members_view(members: Sequence[MemberReport]) -> Table:
    table = plain_table("MEMBER", "RUNNING", "WAITING", "VRAM")
    for member in members:
        held = format_size(member.vram_bytes) if member.vram_bytes else "-"
        add_row(table, member.name, str(member.running), str(member.waiting), held)
    return table


def nodes_view(nodes: Sequence[NodeReport]) -> Group:
    parts: list[Table | Text] = []
    for node in nodes:
        heading = f"{node.name}: {node.cpus} CPUs, {format_size(node.ram_bytes)} RAM, {len(node.gpus) or 'no'} GPUs"
        parts.append(Text(printable(heading), "bold"))
        table = plain_table("GPU", "MODEL", "MEMORY", "")
        table.show_header = False
        for gpu in node.gpus:
            add_row(table, str(gpu.index), gpu.model, _bar(gpu), _describe(gpu))
        parts += [table, *(Text(printable(line), "yellow") for line in node.left_out)]
    if any(node.gpus for node in nodes):
        parts.append(Text(_LEGEND, "dim"))
    return Group(*parts, *_notice(node.simulated for node in nodes))


def _describe(gpu: GpuReport) -> str:
    total = format_size(gpu.memory_bytes) if gpu.memory_bytes else "an unknown size"
    facts = [
        gpu.unavailable,
        "one job at a time" if gpu.is_exclusive else None,
        f"{format_size(gpu.reserved_bytes)} of {total} reserved",
        None if gpu.used_bytes is None else f"{format_size(gpu.used_bytes)} used",
        f"{format_size(gpu.foreign_bytes)} with others" if gpu.foreign_bytes else None,
        " ".join(gpu.job_ids),
    ]
    return ", ".join(filter(None, facts))


def _bar(gpu: GpuReport) -> Text:
    ours_used = min(gpu.reserved_bytes, max(0, (gpu.used_bytes or 0) - gpu.foreign_bytes))
    bar = Text()
    for symbol, style, up_to_bytes in [
        ("▓", "red", gpu.foreign_bytes),
        ("█", "green", gpu.foreign_bytes + ours_used),
        ("▒", "cyan", gpu.foreign_bytes + gpu.reserved_bytes),
    ]:
        cells = min(_BAR_CELLS, -(-up_to_bytes * _BAR_CELLS // gpu.memory_bytes)) if gpu.memory_bytes else 0
        bar.append(symbol * (cells - len(bar)), style)
    return bar.append("·" * (_BAR_CELLS - len(bar)), "dim")


def _notice(simulated: Iterable[bool]) -> list[Text]:
    return [Text(SIMULATED_NOTICE, "yellow")] if any(simulated) else []
