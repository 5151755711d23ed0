"""The options of `cumulus rehearse`."""

from pathlib import Path
from typing import Annotated

import typer

from cumulus.text.console import JsonFlag

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def rehearse(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="As you would run it.")],
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run it on this GPU, or on a size such as 24Gi. Default: an A100."),
    ] = None,
    gpu_count: Annotated[int, typer.Option(metavar="N", help="How many GPUs the command finds.")] = 1,
    json: JsonFlag = False,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Run so many optimizer steps, whether or not memory has settled.")
    ] = None,
    largest: Annotated[
        bool, typer.Option("--largest", help="Find the largest number that fits --gpu in place of {} in the command.")
    ] = False,
    multiple_of: Annotated[int, typer.Option(metavar="N", help="With --largest, try only multiples of this.")] = 1,
    snapshot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write PyTorch's memory snapshot.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the timeline, as PNG, SVG or PDF.")] = None,
    time_limit: Annotated[str, typer.Option(metavar="TIME", help="The longest that it may take.")] = "10m",
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most RAM that it may take. Default: 80% of what is free.")
    ] = None,
    show_output: Annotated[bool, typer.Option("--show-output", help="Show what the command prints.")] = False,
    allow_network: Annotated[
        bool, typer.Option("--allow-network", help="Let it reach more than the Hugging Face Hub. It may then upload.")
    ] = False,
    unconfined: Annotated[
        bool, typer.Option("--unconfined", help="Run it without the sandbox. It may then change your files.")
    ] = False,
) -> None:
    """Size an unchanged command without a GPU, by running its first steps on a stand-in.

    It needs a CUDA build of PyTorch, and leaves nothing behind. With --gpu, the exit status is 0 if the job runs there,
    1 if it does not, and 2 for an error.

    \b
    cumulus rehearse -- python train.py --batch-size 8
    cumulus rehearse --gpu h100 --gpu-count 8 -- accelerate launch --config_file fsdp.yaml train.py
    cumulus rehearse --gpu 4090 --largest -- python train.py --batch-size {}
    """
    options = dict(locals())
    from cumulus_predictor.commands import rehearsals

    raise typer.Exit(rehearsals.run(**options))
