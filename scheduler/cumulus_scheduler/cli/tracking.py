"""Commands for MLflow."""

import os
import socket
from functools import partial
from typing import Annotated

import typer

from cumulus.errors import InputError
from cumulus.storage.home import Home
from cumulus.text.console import JsonFlag, print_json
from cumulus_scheduler.cli.arguments import client

app = typer.Typer()


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
    host: Annotated[str, typer.Option(help="The address to listen on. MLflow's UI has no login.")] = "127.0.0.1",
) -> None:
    """Serve MLflow's UI for the runs in CUMULUS_HOME. From another machine: ssh -L 5000:127.0.0.1:5000 HOST."""
    from importlib.metadata import entry_points

    from cumulus.tracking import mlflow_store, outbox
    from cumulus.tracking.destination import Destination
    from cumulus.tracking.ui import FIRST_PAGE_VARIABLE

    destination = Destination.from_environment(os.environ, name="")
    uri = destination.uri
    if uri and mlflow_store.is_served(uri):
        print("Runs go to the MLflow server in MLFLOW_TRACKING_URI. Open that address in a browser.")
        return
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        problem = f"cannot be listened on ({os.strerror(error.errno) if error.errno and error.errno > 0 else error})"
        raise InputError("address", f"{host}:{port}", problem, "Choose another with --port or --host.") from None
    home = Home.locate().create()
    mlflow_store.configure()
    uri = uri or mlflow_store.default_uri(home)
    outbox.start_shipper(home)
    store = mlflow_store.open_client(home, uri)
    experiment = mlflow_store.destination_experiment(store, home, destination, partial(typer.echo, err=True))
    page = os.environ[FIRST_PAGE_VARIABLE] = f"#/experiments/{experiment}/runs?workflowType=machine_learning"
    print(f"In a few seconds the runs will be at http://{host}:{port}/{page}\nCtrl-C stops the server.", flush=True)
    # With MLflow's defaults the UI alone is 11 processes and over 2 GB.
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    os.chdir(home.root)
    stores = ["--backend-store-uri", uri, "--artifacts-destination", str(home.mlflow_artifacts)]
    # MLflow passes on the Ctrl-C that uvicorn has had already, and a lifespan that is cut short prints a traceback.
    uvicorn = "--uvicorn-opts=--no-access-log --lifespan off"
    options = [*stores, "--host", host, "--port", str(port), "--workers", "1", uvicorn]
    if entry_points(group="mlflow.app", name="cumulus"):  # A source tree that is not installed has none.
        options += ["--app-name", "cumulus"]
    from mlflow.cli import cli  # In this process, which has spent seconds on importing MLflow already.

    cli.main(["server", *options], prog_name="mlflow")


@app.command()
def sync(json: JsonFlag = False) -> None:
    """Send MLflow whatever it lacks of any job or run, and wait until it has. Exits with 1 if some could not be."""
    from cumulus.storage.run_folder import RunFolder
    from cumulus.tracking.backlog import ship_all
    from cumulus_scheduler.jobs.folder import JobFolder

    home = Home.locate()
    cumulus = client()
    jobs = [cumulus.folder(job.run_id, parts=["events", "logs", "artifacts"]) for job in JobFolder.all(home)]
    shipped, failed = ship_all(
        home, [*jobs, *(RunFolder(path) for path in sorted(home.runs.glob("*")) if path.is_dir())]
    )
    if json:
        print_json({"shipped": shipped, "failed": failed})
    else:
        print(f"Brought {len(shipped)} runs up to date.")
        for run_id, reason in failed.items():
            typer.echo(f"Could not ship {run_id}: {reason}", err=True)
    raise typer.Exit(1 if failed else 0)
