"""Times the predictor's commands as a user runs them: python -m benchmarks.predict_speed

Each answer is set against `import torch`, and the history at 100,000 profiles against a tenth of that. The profiles are
made up, and stay in a temporary home.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from cumulus.text.console import run_app
from cumulus.units import GIB, MIB

CUMULUS = (sys.executable, "-m", "cumulus_scheduler")
LORA = "llama-3.1-8b --lora-rank 16 --batch-size 4 --sequence-length 2048"
QUESTIONS = (
    LORA,
    f"{LORA} --gpu 4090 --no-advice",
    f"{LORA} --gpu h200",
    f"{LORA} --gpu 4090",
    "sdxl --batch-size 4",
    "sdxl --batch-size 4 --gpu 4090",
)
MODELS = ("gpt2", "bert-base", "t5-base", "llama-3.2-1b", "llama-3.1-8b", "mistral-7b", "qwen2.5-7b", "gemma-2-2b")
PROFILE_COUNTS = (10_000, 100_000)

app = typer.Typer(add_completion=False)


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def cost(folder: Path, *command: str) -> Cost:
    """What the command printed is left in `output`."""
    environment = {**os.environ, "CUMULUS_HOME": str(folder / "home")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode, as torch does.
    with (folder / "output").open("wb") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not (process.returncode == 1 and "too small" in (folder / "output").read_text()):
        raise SystemExit(f"`{' '.join(command)}` failed.")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def random_workloads(count: int) -> Iterator[dict[str, Any]]:
    draw = random.Random(0)
    for _ in range(count):
        yield {
            "model": draw.choice(MODELS),
            "batch_size": draw.randint(1, 32),
            "sequence_length": draw.randint(64, 512),
            "precision": draw.choice(("bf16-mixed", "bf16-true")),
            "gradient_checkpointing": draw.random() < 0.5,
            "lora_rank": draw.choice(("", 16)),
        }


def write_table(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        for index, row in enumerate(rows):
            writer.writerows([row.values()] if index else [row.keys(), row.values()])


def time_answers(folder: Path, repeats: int) -> None:
    commands = [(sys.executable, "-c", "import torch"), *((*CUMULUS, "predict", *line.split()) for line in QUESTIONS)]
    rounds = [[cost(folder, *command) for command in commands] for _ in range(repeats)]
    torch, *answers = map(min, zip(*rounds, strict=True))
    print(f"import torch: {torch.seconds:.2f} s, {torch.cpu_seconds:.2f} CPU s (best of {repeats})")
    for line, answer in zip(QUESTIONS, answers, strict=True):
        ratios = f"{answer.seconds / torch.seconds:.2f} of that, {answer.cpu_seconds / torch.cpu_seconds:.2f} by CPU"
        print(f"predict {line}: {ratios}")


def time_table(folder: Path, rows: int) -> None:
    write_table(table := folder / "workloads.csv", random_workloads(rows))
    taken = cost(folder, *CUMULUS, "predict", "--json", "--from", str(table))
    methods = Counter(answer.get("method", "error") for answer in json.loads((folder / "output").read_text()))
    speed = f"{rows / taken.seconds:,.0f} rows a second, {rows / taken.cpu_seconds:,.0f} by CPU"
    print(f"predict --from, {rows:,} rows, start-up included: {speed} ({dict(methods)})")


def history_costs(folder: Path, count: int) -> dict[str, Cost]:
    folder.mkdir()
    figures = ({"gpu": "B300", "peak_allocated_bytes": 200 * GIB + 512 * number} for number in range(count))
    write_table(table := folder / "profiles.csv", map(dict.__or__, random_workloads(count), figures))
    commands = {
        "history import": ("history", "import", "--no-train", str(table)),
        "history list": ("history", "list"),
        "history export": ("history", "export", str(folder / "export.csv")),
        "predict": ("predict", *LORA.split()),
    }
    return {name: cost(folder, *CUMULUS, *command) for name, command in commands.items()}


def time_history(folder: Path) -> None:
    few, many = (history_costs(folder / str(count), count) for count in PROFILE_COUNTS)
    print("With {1:,} profiles, and against {0:,}:".format(*PROFILE_COUNTS))
    for name, large in many.items():
        seconds = f"{large.cpu_seconds:.1f} CPU s (x{large.cpu_seconds / few[name].cpu_seconds:.1f})"
        print(f"{name}: {seconds}, {large.peak_bytes / MIB:.0f} MiB (x{large.peak_bytes / few[name].peak_bytes:.1f})")


@app.command(help=__doc__)
def main(
    repeats: Annotated[int, typer.Option(min=1)] = 5,
    rows: Annotated[int, typer.Option(min=1, help="The length of the table.")] = 5000,
) -> None:
    with tempfile.TemporaryDirectory() as name:
        time_answers(Path(name), repeats)
        time_table(Path(name), rows)
        time_history(Path(name))


if __name__ == "__main__":
    run_app(app)
