"""Turns a row of measurements into a command, with its own libraries and a model without weights."""

import csv
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cumulus_predictor.catalogue.models import find_model
from cumulus_predictor.rehearsal.request import RehearsalRequest

Row = dict[str, str]

JOBS = Path(__file__).with_name("rehearsal_jobs")
_TABLE = Path(__file__).parents[1] / "data" / "measurements.csv"
_SCRIPTS = {
    ("fitcheck", "hf-peft-loop"): "peft_loop.py",
    ("fms-acceleration", "hf-trainer"): "trainer.py",
    ("milabench", "hf-loop"): "full_loop.py",
    ("rasbt-memory-optim", "lightning-fabric"): "vit.py",
}
# By the row's transformers: the nearest torch that the stand-in runs, and the other libraries as they were then.
_STACKS = {
    "": ("2.4.1", "numpy<2 torchvision==0.19.1 lightning==2.4.0"),
    "4.39.3": ("2.4.1", "numpy<2 transformers==4.39.3 peft==0.10.0 accelerate==0.29.3 bitsandbytes==0.43.1"),
    "4.45.2": ("2.4.1", "numpy<2 transformers==4.45.2 peft==0.13.2 accelerate==1.0.1 bitsandbytes==0.44.1"),
    "4.48.1": ("2.4.1", "numpy<2 transformers==4.48.1 peft==0.14.0 accelerate==1.3.0 bitsandbytes==0.45.1"),
    "4.49.0": ("2.6.0", "transformers==4.49.0"),
    "5.0.0": ("2.10.0", "transformers==5.0.0 peft==0.18.1 accelerate==1.12.0 bitsandbytes==0.49.1"),
    "5.17.0": ("2.14.1", "transformers==5.17.0 peft==0.22.0 accelerate==1.16.0 bitsandbytes==0.51.0"),
}


def measured_rows() -> Iterator[Row]:
    """Those of grades A and B that have a figure, and a stack for which there is a script."""
    with _TABLE.open(newline="", encoding="utf-8") as stream:
        for number, row in enumerate(csv.DictReader(stream)):
            if (row["source"], row["stack"]) in _SCRIPTS and row["grade"] in ("A", "B") and row["oom"] == "false":
                yield {**row, "id": f"{row['source']}/{number}"}


@dataclass(frozen=True)
class Stage:
    folder: Path
    """It keeps the environments, which take some 25 GB, and the models."""

    def request(self, row: Row) -> RehearsalRequest:
        python = self.python(row["transformers_version"])
        model = [self.model(row, python)] if row["transformers_version"] else []
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={row['gpu_count']}"]
        command = [python, *(launcher if row["stack"] == "hf-trainer" and row["sharding"] == "fsdp" else [])]
        return RehearsalRequest(
            [*map(str, [*command, JOBS / _SCRIPTS[row["source"], row["stack"]], *model]), json.dumps(row)],
            gpu=row.get("gpu") or None,
            gpu_count=int(row["gpu_count"]),
            env={"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1", "HF_DEACTIVATE_ASYNC_LOAD": "1"},
            cwd=self.folder,
        )

    def python(self, transformers: str) -> Path:
        torch, libraries = _STACKS[transformers]
        base = self._environment(f"torch-{torch}", [f"torch=={torch}"])
        return self._environment(f"libraries-{transformers or 'vit'}", libraries.split(), base) / "bin" / "python"

    def model(self, row: Row, python: Path) -> Path:
        """With weights for a causal model, which each release names in its own way."""
        name, dtype = row["model"], row["weights_dtype"]
        folder = python.parents[1] / "models" / f"{name.replace('/', '--')}-{dtype}"
        folder.mkdir(parents=True, exist_ok=True)
        # No sample is longer than a window, and flash attention would build no mask for one.
        (folder / "config.json").write_text(json.dumps({**find_model(name).config, "sliding_window": None}))
        if row["head"] == "causal-lm" and not (folder / "model.safetensors.index.json").exists():
            subprocess.run([python, JOBS / "hollow.py", folder, {"fp16": "F16", "bf16": "BF16"}[dtype]], check=True)
        return folder

    def _environment(self, name: str, requirements: list[str], base: Path | None = None) -> Path:
        folder = self.folder / name
        if not (folder / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            if base is not None:
                (packages,) = folder.glob("lib/*/site-packages")
                (packages / "torch.pth").write_text(str(base / packages.relative_to(folder)))
            subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements], check=True)
            (folder / "installed").touch()
        return folder
