"""The `cumulus` command. It imports only the module of the subcommand that is run."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from cumulus import __version__
from cumulus.console import run_app

COMMANDS = {
    "cumulus_predictor.commands": ("predict", "profile", "history", "train"),
    "cumulus_scheduler.cli.submit": ("submit",),
    "cumulus_scheduler.cli.watching": ("jobs", "status", "logs", "tail", "wait", "results"),
    "cumulus_scheduler.gateway.commands": ("tunnel",),
    "cumulus_scheduler.cli.steering": ("cancel", "hold", "release", "priority", "clean"),
    "cumulus_scheduler.cli.cluster": ("nodes", "drain", "undrain", "scheduler"),
    "cumulus_scheduler.cli.tracking": ("ui", "sync"),
    "cumulus_scheduler.cli.checking": ("demo", "doctor"),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cumulus {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Predict a job's GPU memory, pack jobs onto GPUs by it, and resume them after eviction.

    \b
    cumulus demo
    cumulus predict llama-3.1-8b --lora-rank 16 --batch-size 4 --sequence-length 2048 --gpu 4090
    cumulus submit train.py --vram-gb 8 -- --epochs 3
    cumulus jobs --watch
    """


def build_app(command: str | None = None) -> typer.Typer:
    """With the module of that command, or with all."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for module in [module for module, names in COMMANDS.items() if command in names] or COMMANDS:
        app.add_typer(import_module(module).app)
    return app


def main() -> None:
    run_app(build_app(sys.argv[1] if len(sys.argv) > 1 else None))
