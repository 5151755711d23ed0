"""The options of `cumulus predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cumulus.console import JsonFlag
from cumulus.workload import CHOICES

app = typer.Typer()

Text = str | None
Flag = bool | None


def _count(help: str, *names: str) -> Any:
    """Taken as text, so that `Workload` reads an option as it reads a table's cell."""
    return typer.Option(*names, metavar="N", help=help)


def _choice(field: str, help: str = "") -> Any:
    return typer.Option(metavar="NAME", help=f"{help} One of: {', '.join(CHOICES[field])}.".strip())


def _flag(name: str, help: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=help, show_default=False)


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[Text, typer.Argument(metavar="[MODEL]", help="A catalogue name, a hub id or a folder.")] = None,
    table: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="A CSV, JSON or YAML table. Other options apply to every row."),
    ] = None,
    trace: Annotated[
        Text, typer.Option(metavar="FILE.py:FACTORY", help="A function that returns a model, or a model and a batch.")
    ] = None,
    gpu: Annotated[Text, typer.Option(metavar="NAME", help="Judge the job against a GPU, or a size: 24Gi.")] = None,
    advice: Annotated[bool, _flag("advice", "With --gpu, search for the largest batch and for what would fit.")] = True,
    quick: Annotated[Flag, _flag("quick", "With --from, skip the allocator's replay. Default: over 600 rows.")] = None,
    json: JsonFlag = False,
    batch_size: Annotated[Text, _count("Samples per GPU.", "--batch-size", "-b")] = None,
    sequence_length: Annotated[Text, _count("Tokens per sample.", "--sequence-length", "--seq-len", "-s")] = None,
    decoder_length: Annotated[Text, _count("Target tokens of an encoder-decoder.")] = None,
    variable_length: Annotated[Flag, _flag("variable-length", "Batches are padded, up to the length.")] = None,
    image_size: Annotated[Text, typer.Option(metavar="PIXELS", help="One side, or HxW.")] = None,
    frames: Annotated[Text, _count("Video frames.")] = None,
    parameters: Annotated[Text, _count("The size of a transformer that has no MODEL.")] = None,
    mode: Annotated[Text, _choice("mode")] = None,
    head: Annotated[Text, _choice("head")] = None,
    precision: Annotated[Text, typer.Option(metavar="NAME", help="As in Lightning: bf16-mixed, bf16-true, ...")] = None,
    weights_dtype: Annotated[Text, _choice("weights_dtype")] = None,
    autocast_dtype: Annotated[Text, _choice("autocast_dtype")] = None,
    optimizer: Annotated[Text, _choice("optimizer")] = None,
    optimizer_implementation: Annotated[Text, _choice("optimizer_implementation")] = None,
    gradient_accumulation: Annotated[Text, _count("Batches per optimizer step.")] = None,
    gradient_checkpointing: Annotated[Flag, _flag("gradient-checkpointing", "Activations are recomputed.")] = None,
    attention: Annotated[Text, _choice("attention")] = None,
    loss: Annotated[Text, _choice("loss")] = None,
    lora_rank: Annotated[Text, _count("Train LoRA adapters of this rank.")] = None,
    lora_targets: Annotated[Text, typer.Option(metavar="NAMES", help="Such as q_proj,v_proj or all-linear.")] = None,
    lora_dropout: Annotated[Text, typer.Option(metavar="RATE", help="The adapters' dropout, such as 0.05.")] = None,
    adapter_dtype: Annotated[Text, _choice("adapter_dtype")] = None,
    quantization: Annotated[Text, _choice("quantization")] = None,
    kbit_upcast: Annotated[Flag, _flag("kbit-upcast", "PEFT casts the unquantised weights to fp32.")] = None,
    gpu_count: Annotated[Text, _count("GPUs that share the job.")] = None,
    sharding: Annotated[Text, _choice("sharding")] = None,
    text_encoder: Annotated[Text, _choice("text_encoder")] = None,
    vae: Annotated[Text, _choice("vae")] = None,
    ema: Annotated[Flag, _flag("ema", "An average of the weights is kept on the GPU.")] = None,
    keeps_outputs: Annotated[Flag, _flag("keeps-outputs", "A step's logits live on into the next.")] = None,
    drops_outputs: Annotated[Flag, _flag("drops-outputs", "Only the loss outlives the forward pass.")] = None,
    keeps_gradients: Annotated[Flag, _flag("keeps-gradients", "Gradients are zeroed, not freed.")] = None,
    late_zero_grad: Annotated[Flag, _flag("late-zero-grad", "Gradients go after the forward pass: Lightning.")] = None,
    expandable_segments: Annotated[Flag, _flag("expandable-segments", "That allocator setting is on.")] = None,
    torch_version: Annotated[Text, typer.Option(metavar="VERSION", help="If it is not a current one.")] = None,
    transformers_version: Annotated[Text, typer.Option(metavar="VERSION", help="If it is not a current one.")] = None,
) -> None:
    """Predict a job's peak GPU memory, without a GPU.

    With --gpu, the exit status is 0 if the job runs there, 1 if it does not, and 2 for an error.

    \b
    cumulus predict llama-3.1-8b --lora-rank 16 --batch-size 4 --sequence-length 2048 --gpu 4090
    cumulus predict sdxl --image-size 1024 --precision bf16-mixed --gradient-checkpointing
    cumulus predict --from workloads.csv --json
    cumulus predict --trace model.py:build --batch-size 64
    """
    from cumulus_predictor.commands import answers

    raise typer.Exit(answers.run(context.params, table=table, factory=trace, as_json=json))
