"""The `cumulus` command. It imports only the module of the subcommand that is run."""

import sys
from importlib import import_module

import typer

from cumulus.text.console import run_app
from cumulus_scheduler.cli.root import root_app

COMMANDS = {
    "cumulus_predictor.commands": ("predict", "models", "rehearse", "profile", "history", "train"),
    "cumulus_scheduler.cli.submit": ("submit", "rerun"),
    "cumulus_scheduler.cli.inspection": ("jobs", "status", "logs", "tail", "wait", "results"),
    "cumulus_scheduler.cli.tunnel": ("tunnel",),
    "cumulus_scheduler.cli.control": ("cancel", "hold", "release", "priority"),
    "cumulus_scheduler.cli.housekeeping": ("runs", "clean"),
    "cumulus_scheduler.cli.cluster": ("nodes", "drain", "undrain", "scheduler"),
    "cumulus_scheduler.cli.pool": ("pool",),
    "cumulus_scheduler.cli.tracking": ("ui", "sync"),
    "cumulus_scheduler.cli.diagnostics": ("demo", "doctor"),
}


def build_app(command: str | None = None) -> typer.Typer:
    """With the module of that command, or with all."""
    app = root_app()
    for module in [module for module, names in COMMANDS.items() if command in names] or COMMANDS:
        app.add_typer(import_module(module).app)
    return app


def main() -> None:
    run_app(build_app(*sys.argv[1:2]))
