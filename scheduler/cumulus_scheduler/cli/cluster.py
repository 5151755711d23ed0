"""Commands for the GPUs and the daemon."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from cumulus.errors import InputError
from cumulus.storage.home import Home
from cumulus.text.console import JsonFlag, print_json
from cumulus_scheduler.cli.arguments import client

if TYPE_CHECKING:
    from cumulus_scheduler.backends.local.control import DaemonControl

app = typer.Typer()
scheduler = typer.Typer(no_args_is_help=True, help="The daemon. It starts by itself when a job needs it.")
app.add_typer(scheduler, name="scheduler")

Targets = Annotated[list[str] | None, typer.Argument(help="GPUs by index or UUID, or the node's name. Default: all.")]


@app.command()
def nodes(json: JsonFlag = False) -> None:
    """Show each GPU's reserved and used memory, and why any GPU is left out."""
    reports = client().list_nodes()
    if json:
        print_json([asdict(report) for report in reports])
        return
    from rich.console import Console

    from cumulus_scheduler.jobs.views import nodes_view

    Console().print(nodes_view(reports))


@app.command()
def drain(targets: Targets = None) -> None:
    """Evict the jobs of these GPUs, and start no more there. Jobs that are not preemptible finish first."""
    client().drain(*targets or [])


@app.command()
def undrain(targets: Targets = None) -> None:
    """Offer drained GPUs again."""
    client().undrain(*targets or [])


@scheduler.command()
def start(json: JsonFlag = False) -> None:
    """Start the daemon, and return once it is ready."""
    _need_daemon()
    _control().start()
    status(json)


@scheduler.command()
def stop(json: JsonFlag = False) -> None:
    """Stop the daemon. Running jobs go on, and the next daemon adopts them."""
    _control().stop()
    status(json)


@scheduler.command()
def status(json: JsonFlag = False) -> None:
    """Say whether the daemon is running."""
    control = _control()
    pid = control.pid()
    if json:
        print_json({"running": pid is not None, "pid": pid, "log": control.log})
    else:
        print("The scheduler is not running." if pid is None else f"The scheduler is running, as process {pid}.")


@scheduler.command()
def run() -> None:
    """Run the daemon in the foreground, as for a service manager."""
    from cumulus_scheduler.backends.local.daemon import serve

    _need_daemon()
    serve(Home.locate())


def _need_daemon() -> None:
    """Also reports a mistake in the settings, which is better seen here than in the daemon's log."""
    from cumulus_scheduler.backends.registry import Settings, open_backend

    settings = Settings.load(Home.locate())
    if "daemon" not in (backend := open_backend(Home.locate(), settings)).supports:
        raise InputError(
            "backend", settings.backend, "has no daemon", f"Just submit: {backend.title} does the scheduling."
        )


def _control() -> "DaemonControl":
    from cumulus_scheduler.backends.local.control import DaemonControl

    return DaemonControl(Home.locate())
