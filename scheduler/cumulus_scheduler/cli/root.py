"""The `cumulus` command itself, without its subcommands."""

from typing import Annotated

import typer

from cumulus import __version__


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
    cumulus rehearse --gpu 4090 -- python train.py
    cumulus predict llama-3.1-8b --lora-rank 16 --batch-size 4 --sequence-length 2048 --gpu 4090
    cumulus submit train.py --vram-gb 8 -- --epochs 3
    cumulus jobs --watch
    """


def root_app() -> typer.Typer:
    return typer.Typer(
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
