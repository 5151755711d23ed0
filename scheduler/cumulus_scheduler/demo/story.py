"""Submits the demo's jobs through the public client, and narrates what the scheduler does with them."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from cumulus.errors import CumulusError
from cumulus.text.console import printable
from cumulus.tracking.events import Cursor, read_events
from cumulus.tracking.shipper import ship
from cumulus.units import GIB, format_size
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.client import CumulusClient
from cumulus_scheduler.demo.sizing import sizing_options
from cumulus_scheduler.jobs.reports import SIMULATED_NOTICE, GpuReport
from cumulus_scheduler.jobs.timeline import measured_peaks, read_timeline
from cumulus_scheduler.jobs.views import STATUS_STYLES, add_row, nodes_view, plain_table

_DIGITS, _OCCUPANT = (Path(__file__).with_name("scripts") / name for name in ("digits.py", "occupant.py"))
_PATIENCE_SECONDS = 600


def run_demo(*, quiet: bool = False) -> dict[str, Any]:
    os.environ["CUMULUS_BACKEND"] = "local"
    client = CumulusClient()
    daemon = DaemonControl(client.home)
    had_daemon = daemon.pid() is not None
    if client.list_jobs(ended_since=time.time()):
        raise CumulusError(
            f"{client.home.root} has unfinished jobs, which the demo could evict. Give it another CUMULUS_HOME."
        )
    gpus = client.list_nodes()[0].gpus
    if not _suit_the_demo(gpus):
        os.environ["CUMULUS_SIMULATED_GPUS"] = "24"
        client = CumulusClient()
    story = _Story(client, Console(quiet=quiet, highlight=False))
    if gpus and not _suit_the_demo(gpus):
        story.say("This machine's GPUs are busy or differ in size, so the demo leaves them alone.")
    try:
        return story.tell()
    finally:
        for job_id in story.names:
            client.cancel(job_id)
        if not had_daemon:
            daemon.stop()


def _suit_the_demo(gpus: list[GpuReport]) -> bool:
    is_idle = all(gpu.foreign_bytes < GIB and not gpu.unavailable for gpu in gpus)
    return is_idle and len({gpu.memory_bytes for gpu in gpus}) == 1 and (gpus[0].memory_bytes or 0) >= 4 * GIB


class _Story:
    def __init__(self, client: CumulusClient, console: Console) -> None:
        self._client, self._console = client, console
        self._began = time.time()
        self._cursors: dict[str, Cursor] = {}
        self._timeline: list[dict[str, Any]] = []
        self.names: dict[str, str] = {}

    def say(self, text: str, style: str = "bold") -> None:
        self._console.print(Text(text, style))

    def tell(self) -> dict[str, Any]:
        (node,) = self._client.list_nodes()
        if node.simulated:
            self.say(SIMULATED_NOTICE, "yellow")
        self.say("\n1. Cumulus sizes digits.py, a plain Lightning script that knows nothing of it.")
        sizing = sizing_options(self._client, _DIGITS, lambda text: self.say(text, ""))
        self._screen = Live(console=self._console, auto_refresh=False, transient=True)
        with tempfile.TemporaryDirectory() as scratch, self._screen:
            digits, urgent = self._run_jobs(node.gpus, sizing, Path(scratch, "go-home"))
        is_exact = self._compare_results(digits, urgent)
        folder = self._client.folder(digits)
        estimate, measured = folder.job().estimate, measured_peaks(folder)
        assert estimate is not None
        self._compare_memory(estimate, measured, node.simulated)
        with self._console.status("Sending the runs to MLflow"):
            self._ship()
        self.say(f"\nThe three runs are in MLflow. Open them with:\n  {_ui_command()}")
        return {
            "simulated": node.simulated,
            "jobs": [asdict(self._client.get_job(job_id)) for job_id in self.names],
            "timeline": self._timeline,
            "is_exact": is_exact,
            "predicted": estimate,
            "measured": measured or None,
            "ui_command": _ui_command(),
        }

    def _run_jobs(self, gpus: list[GpuReport], sizing: dict[str, Any], go_home: Path) -> tuple[str, str]:
        client = self._client
        card = min((gpu.memory_bytes or 0) - gpu.foreign_bytes for gpu in gpus)
        taken = card // 4

        self.say("\n2. A neighbour takes a quarter of a GPU, and digits runs beside it.")
        stay = [str(_PATIENCE_SECONDS), str(go_home)]
        neighbour = self._submit("neighbour", _OCCUPANT, args=stay, vram_gb=taken / GIB, priority=6)
        self._watch(lambda: client.get_status(neighbour) == "running")
        digits = self._submit("digits", _DIGITS, priority=3, **sizing)
        self._watch(lambda: self._has_validated(digits))

        self.say("\n3. An urgent job does not fit. digits has the lowest priority, so it saves and yields.")
        too_much = card - taken - (client.get_job(digits).vram_bytes or 0) // 2
        shape = {"vram_gb": too_much / GIB, "gpu_count": len(gpus), "launch_ranks": False}
        urgent = self._submit("urgent", _DIGITS, priority=8, **shape)
        self._watch(lambda: client.get_status(urgent) in ("running", "succeeded"))

        self.say("\n4. Once there is room again, digits resumes where it stopped.")
        self._watch(lambda: client.get_status(digits) == "succeeded")
        go_home.touch()
        self._watch(lambda: client.get_status(neighbour) == client.get_status(urgent) == "succeeded")
        return digits, urgent

    def _submit(self, name: str, script: Path, **options: Any) -> str:
        job_id = self._client.submit(script, project=script.parent, name=name, **options).job_id
        self.names[job_id], self._cursors[job_id] = name, {}
        return job_id

    def _has_validated(self, job_id: str) -> bool:
        events = read_events(self._client.folder(job_id))
        return any(event.kind == "metrics" and "val_accuracy" in event.fields["values"] for event in events)

    def _watch(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            over = is_over()
            self._print_news()
            self._screen.update(nodes_view(self._client.list_nodes()), refresh=True)
            if over:
                return
            for job in map(self._client.get_job, self.names):
                if job.status in ("failed", "cancelled") or time.monotonic() > deadline:
                    raise CumulusError(
                        f"The demo cannot go on: {job.name} is {job.status} ({job.reason}). "
                        f"See `cumulus logs {job.job_id}` and `cumulus doctor`."
                    )
            time.sleep(0.2)

    def _print_news(self) -> None:
        news = [
            (moment, name)
            for job_id, name in self.names.items()
            for moment in read_timeline(self._client.folder(job_id), self._cursors[job_id])
        ]
        for moment, name in sorted(news, key=lambda entry: entry[0].time):
            self._timeline.append({"job": name, **asdict(moment)})
            message = printable(moment.message)
            for job_id, other in self.names.items():
                message = message.replace(job_id, other)
            status = (f"{moment.status or '':<10}", STATUS_STYLES.get(moment.status or "", ""))
            self._console.print(Text.assemble(f"{moment.time - self._began:5.1f} s  {name:<10}", status, message))

    def _compare_results(self, *job_ids: str) -> bool:
        self.say("\n5. Both ran the same script, but only digits was interrupted.")
        results = [self._client.get_results(job_id).output.strip().splitlines()[-1] for job_id in job_ids]
        for job_id, result in zip(job_ids, results, strict=True):
            self.say(f"{self.names[job_id]:<8}{printable(result)}", "")
        is_exact = len(set(results)) == 1
        same = "The weights are the same, bit for bit."
        self.say(f"{same if is_exact else 'The weights differ. Equal bits need deterministic kernels.'}\n")
        return is_exact

    def _compare_memory(self, estimate: dict[str, Any], measured: dict[str, int], simulated: bool) -> None:
        table = plain_table("GPU memory of digits", "predicted", "measured")
        unknown = "not measured (simulated GPU)" if simulated else "not measured"
        for quantity in ("allocated", "reserved", "device"):
            key = f"{quantity}_bytes"
            add_row(
                table, quantity, format_size(estimate[key]), format_size(measured[key]) if key in measured else unknown
            )
        self._console.print(table)

    def _ship(self) -> None:
        try:
            for job_id in self.names:
                ship(self._client.home, self._client.folder(job_id))
        except Exception as error:  # MLflow and its stores raise many kinds.
            raise CumulusError(f"The jobs ran, but MLflow did not take them ({error}). Try `cumulus sync`.") from error


def _ui_command() -> str:
    """As it must be typed here: after `make demo`, the environment is not on the PATH."""
    program = Path(sys.executable).with_name("cumulus")
    on_path = str(program.parent) in os.environ.get("PATH", "").split(os.pathsep)
    shown = program.relative_to(Path.cwd()) if program.is_relative_to(Path.cwd()) else program
    home = f"CUMULUS_HOME={shlex.quote(os.environ['CUMULUS_HOME'])} " if os.environ.get("CUMULUS_HOME") else ""
    return f"{home}{'cumulus' if on_path or not program.exists() else shlex.quote(str(shown))} ui"
