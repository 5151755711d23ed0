"""The `cumulus` command. It imports only the module of the subcommand that is run."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from cumulus.console import run_app

if TYPE_CHECKING:
    import typer

COMMANDS = {
    "cumulus_predictor.commands": ("predict", "rehearse", "profile", "history", "train"),
    "cumulus_scheduler.cli.submit": ("submit",),
    "cumulus_scheduler.cli.watching": ("jobs", "status", "logs", "tail", "wait", "results"),
    "cumulus_scheduler.gateway.commands": ("tunnel",),
    "cumulus_scheduler.cli.steering": ("cancel", "hold", "release", "priority"),
    "cumulus_scheduler.cli.housekeeping": ("runs", "clean"),
    "cumulus_scheduler.cli.cluster": ("nodes", "drain", "undrain", "scheduler"),
    "cumulus_scheduler.cli.tracking": ("ui", "sync"),
    "cumulus_scheduler.cli.checking": ("demo", "doctor"),
}
_INTERRUPTED_EXIT_CODE = 130


def build_app(command: str | None = None) -> "typer.Typer":
    """With the module of that command, or with all."""
    from cumulus_scheduler.cli.root import root_app

    app = root_app()
    for module in [module for module, names in COMMANDS.items() if command in names] or COMMANDS:
        app.add_typer(import_module(module).app)
    return app


def main() -> None:
    command, *words = sys.argv[1:] or [""]
    if command == "submit":
        from cumulus_scheduler.cli import submitting

        if (values := submitting.parse_plain(words)) is not None:
            try:
                return run_app(lambda **_: submitting.submit(**values))
            except KeyboardInterrupt:
                sys.exit(_INTERRUPTED_EXIT_CODE)
    return run_app(build_app(command))
