"""The options of `cumulus predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cumulus.text.console import JsonFlag, with_flags
from cumulus_predictor.kinds.workload import SETTINGS

app = typer.Typer()

Text = str | None
Flag = bool | None


def _flag(name: str, help: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=help, show_default=False)


def predict(
    context: typer.Context,
    model: Annotated[
        Text,
        typer.Argument(metavar="[MODEL]", help=f"{SETTINGS['model'].help} Or a YAML of axolotl, LLaMA-Factory or TRL."),
    ] = None,
    accelerate_config: Annotated[Text, typer.Option(metavar="FILE", help="With a YAML, Accelerate's file.")] = None,
    deepspeed: Annotated[Text, typer.Option(metavar="FILE", help="With a YAML, DeepSpeed's file.")] = None,
    table: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="A CSV, JSON or YAML table. Other options apply to every row."),
    ] = None,
    trace: Annotated[
        Text, typer.Option(metavar="FILE.py:FACTORY", help="A function that returns a model, or a model and a batch.")
    ] = None,
    advice: Annotated[bool, _flag("advice", "With --gpu, search for the largest batch and for what would fit.")] = True,
    quick: Annotated[Flag, _flag("quick", "With --from, skip the allocator's replay. Default: over 600 rows.")] = None,
    json: JsonFlag = False,
    precision: Annotated[
        Text, typer.Option(metavar="NAME", help="bf16-mixed, bf16-true, ... Plain bf16 also loads frozen weights so.")
    ] = None,
    **settings: Any,
) -> None:
    """Predict a job's peak GPU memory, without a GPU.

    With --gpu, the exit status is 0 if the job runs there, 1 if it does not, and 2 for an error.

    \b
    cumulus predict llama-3.1-8b --lora-rank 16 --batch-size 4 --sequence-length 2048 --gpu 4090
    cumulus predict sdxl --image-size 1024 --precision bf16-mixed --gradient-checkpointing
    cumulus predict qlora.yaml --gpu-count 4 --deepspeed zero3.json --gpu h100
    cumulus predict --from workloads.csv --json
    cumulus predict --trace model.py:build --batch-size 64
    """
    from cumulus_predictor.commands import answers

    raise typer.Exit(answers.run(context.params, table=table, factory=trace, as_json=json))


def _option(name: str) -> Any:
    """A value is taken as text, so that `Workload` reads an option as it reads a table's cell."""
    setting, word = SETTINGS[name], name.replace("_", "-")
    if setting.metavar is None:
        return Annotated[Flag, _flag(word, setting.help)]
    return Annotated[Text, typer.Option(f"--{word}", *setting.short_flags, metavar=setting.metavar, help=setting.help)]


app.command()(with_flags(predict, {name: _option(name) for name in SETTINGS if name not in ("model", "config")}))
