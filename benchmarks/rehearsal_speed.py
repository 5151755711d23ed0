"""What a rehearsal of a LoRA job costs: its time against the script's own imports, and its RAM."""

import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.rehearsal_rows import JOBS, Stage
from cumulus.text.console import print_json, run_app

_JOB = {
    "head": "causal-lm",
    "weights_dtype": "bf16",
    "attention": "sdpa",
    "quantization": "none",
    "kbit_upcast": "false",
    "lora_rank": "16",
    "lora_targets": "q_proj k_proj v_proj o_proj",
    "batch_size": "4",
    "sequence_length": "2048",
}

app = typer.Typer(add_completion=False)


def _seconds(*command: object) -> float:
    started = time.monotonic()
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


@app.command()
def main(
    folder: Annotated[Path, typer.Argument(help="It keeps the environment and the models.")],
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Run `cumulus rehearse` on Llama 3.1 with hollow weights, in turn with the script's imports alone."""
    stage = Stage(folder.absolute())
    python = stage.python("5.17.0")

    def rehearse(model: str) -> float:
        script = [python, JOBS / "peft_loop.py", stage.model({**_JOB, "model": model}, python), json.dumps(_JOB)]
        return _seconds(sys.executable, "-m", "cumulus_scheduler", "rehearse", "--", "USE_HUB_KERNELS=0", *script)

    rehearse("llama-3.1-8b")  # The stand-in is compiled once.
    pairs = [
        (_seconds(python, "-c", "import peft, torch, transformers"), rehearse("llama-3.1-8b")) for _ in range(repeats)
    ]
    large_seconds = rehearse("llama-3.1-70b")
    print_json(
        {
            "imports_seconds": round(statistics.median(imports for imports, _ in pairs), 1),
            "8b_against_imports": round(statistics.median(whole / imports for imports, whole in pairs), 2),
            "70b_against_imports": round(large_seconds / statistics.median(imports for imports, _ in pairs), 2),
            "largest_process_gb": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9, 2),
        }
    )


if __name__ == "__main__":
    run_app(app)
