"""Runs a real training step on PyTorch's meta device. That takes over a process, so it happens in another."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.process.background import command_for
from cumulus_predictor.memory.timeline import Timeline
from cumulus_predictor.plan import Plan
from cumulus_predictor.trace import cache

_SECONDS_PER_TRACE = 600
_MOST_WORKERS = 4
_TRACES_PER_START = 6
"""Starting a worker costs about as much as this many small traces."""
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def timelines(plans: Sequence[Plan]) -> list[Timeline | CumulusError]:
    """The timeline of each plan, or why it has none."""
    paths = [cache.path_for(plan) for plan in plans]
    results: dict[Path, Timeline | CumulusError] = {path: found for path in set(paths) if (found := cache.load(path))}
    while missing := {path: plan for path, plan in zip(paths, plans, strict=True) if path not in results}:
        workers = max(1, min(os.cpu_count() or 1, _MOST_WORKERS, len(missing) // _TRACES_PER_START))
        shares = [dict(list(missing.items())[worker::workers]) for worker in range(workers)]
        with ThreadPoolExecutor(workers) as pool:
            for traced in pool.map(_run_worker, shares):
                results |= traced
        cache.prune(paths[0].parent)
    return [results[path] for path in paths]


def _run_worker(plans: dict[Path, Plan]) -> dict[Path, Timeline | CumulusError]:
    """Results up to and including the plan that the worker died on, if it did."""
    results: dict[Path, Timeline | CumulusError] = {}
    with tempfile.TemporaryDirectory() as folder:
        requests = [
            {
                "workload": {key: value for key, value in plan.workload.to_dict().items() if key not in plan.assumed},
                "kind": plan.model.kind,
                "model": asdict(plan.model),
                "path": str(path),
                "error_path": str(Path(folder) / path.name),
            }
            for path, plan in plans.items()
        ]
        try:
            worker = subprocess.run(
                command_for("cumulus_predictor.trace.worker"),
                input=json.dumps(requests).encode(),
                capture_output=True,
                env={**os.environ, **_ENVIRONMENT},
                timeout=_SECONDS_PER_TRACE * len(plans),
                check=False,
            )
            last_words = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"ended with status {worker.returncode}. {last_words}"
        except subprocess.TimeoutExpired:
            ending = f"took more than {_SECONDS_PER_TRACE} s."
        for path, plan in plans.items():
            error = Path(folder) / path.name
            if error.exists():
                results[path] = CumulusError(error.read_text())
            elif timeline := cache.load(path):
                results[path] = timeline
            else:
                results[path] = CumulusError(f"The trace of {plan.model.name} {ending}".strip())
                break
    return results
