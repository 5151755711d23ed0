"""What CumulusCallback gains and costs, beside stock Lightning in the same run. All of it runs on the CPU."""

import importlib
import itertools
import logging
import multiprocessing
import os
import resource
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import lightning.pytorch as pl
import psutil
import torch
import typer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from cumulus.errors import InputError, suggest
from cumulus.text.console import JsonFlag, print_json, run_app
from lightning_cumulus import CumulusCallback

T = TypeVar("T")
Figures = dict[str, float]

_STEP_SECONDS, _STEPS = 0.02, 400
_WIDTH, _LAYERS = 2048, 24
_SAMPLES, _BATCH_SIZE = 1_000_000, 100
_REPEATS = 3

app = typer.Typer(add_completion=False)


def forked(function: Callable[..., T], *arguments: Any) -> T:
    """In a process of its own that has nothing left to import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


class Indices(Dataset[int]):
    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> int:
        return index


class Model(pl.LightningModule):
    """Notes when each step starts. `between` runs at the end of each, and is given the number of steps so far."""

    def __init__(self, width: int = 4, layers: int = 1, between: Callable[[int], object] = lambda _: None) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        self.features, self.between = torch.ones(width), between
        self.before_step: Callable[[], object] = lambda: None
        self.starts: list[float] = []
        self.ends: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())
        self.before_step()

    def training_step(self, batch: Any) -> Any:
        return self.layers(self.features).sum()

    def on_train_batch_end(self, *_: Any) -> None:
        self.between(self.global_step)
        self.ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)


def fit(model: Model, *callbacks: pl.Callback, workers: int = 0, ckpt_path: str | None = None, **options: Any) -> None:
    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", enable_model_summary=False, callbacks=list(callbacks), **options)
    with suppress(SystemExit):
        trainer.fit(model, DataLoader(Indices(), _BATCH_SIZE, shuffle=True, num_workers=workers), ckpt_path=ckpt_path)


def _toy_attempt(config: dict[str, Any], way: str, folder: Path, place: str) -> None:
    os.environ.update(TRACE=way, STOP_AT=place, CUMULUS_HOME=str(folder), TQDM_DISABLE="1")
    os.chdir(folder)
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    protection = {"whole": [], "stock": [OnExceptionCheckpoint(".", "stock")], "cumulus": None}[way]
    if way == "stock":
        config = {**config, "trainer": {**config.get("trainer", {}), "enable_checkpointing": True}}
        if Path("stock.ckpt").exists():
            os.environ["CKPT_PATH"] = "stock.ckpt"
    with suppress(SystemExit):
        importlib.import_module("toy").fit(config, protection)


def exactness() -> Figures:
    """The tests' cases, each signalled once. Exact means the same batches, metrics and final weights."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "lightning_cumulus"))
    cases = importlib.import_module("cases")
    importlib.import_module("toy")
    exact = {"cumulus": 0, "stock": 0}
    for config, place in zip(cases.CASES.values(), itertools.cycle(cases.PLACES)):
        folder = Path(tempfile.mkdtemp())
        forked(_toy_attempt, config, "whole", folder, "")
        for way in exact:
            forked(_toy_attempt, config, way, folder, place)
            forked(_toy_attempt, config, way, folder, "")
            exact[way] += (folder / f"{way}.0").read_text() == (folder / "whole.0").read_text()
    return {"cases": len(cases.CASES), "exact": exact["cumulus"], "stock_exact": exact["stock"]}


def _step_seconds(protected: bool, workers: int, environment: dict[str, str]) -> list[float]:
    os.environ.update(environment)
    model, callbacks = Model(between=lambda _: time.sleep(_STEP_SECONDS)), [CumulusCallback()] * protected
    fit(model, *callbacks, workers=workers, max_steps=_STEPS, devices=int(environment["WORLD_SIZE"]))
    return [later - earlier for earlier, later in itertools.pairwise(model.starts)]


def _launch(count: int) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "0"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def overhead() -> Figures:
    """The median step, which sleeps in place of a GPU's work. Both runs go at once, so that they meet the same load."""
    figures = {}
    for name, ranks, workers in (("one_process", 1, 0), ("two_workers", 1, 2), ("two_ranks", 2, 0)):
        with ProcessPoolExecutor(2 * ranks, multiprocessing.get_context("fork")) as pool:
            stock, ours = (
                [pool.submit(_step_seconds, protected, workers, environment) for environment in _launch(ranks)]
                for protected in (False, True)
            )
            ratio = statistics.median(ours[0].result()) / statistics.median(stock[0].result())
        figures[f"{name}_percent"] = 100 * (ratio - 1)
    return figures


def _state(model: Model) -> list[torch.Tensor]:
    leaves = tree_leaves([model.state_dict(), model.trainer.optimizers[0].state_dict()["state"]])
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class _SavingRam:
    """The peak of what the saves add. Steps are left out, since they fragment the heap without any callback too."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._kept_bytes, self._resident_before = 0, 0

    def save_begins(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # The kernel forgets the peak so far.
        self._resident_before = psutil.Process().memory_info().rss

    def wait_for_save(self) -> None:
        for thread in threading.enumerate():
            if thread.name == "cumulus checkpoint":
                thread.join()
        if self._resident_before:
            added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - self._resident_before
            self.peak_bytes = max(self.peak_bytes, self._kept_bytes + added)
            self._kept_bytes += psutil.Process().memory_info().rss - self._resident_before


def _periodic_saves() -> Figures:
    copies: list[torch.Tensor] = []
    plain_seconds: list[float] = []
    ram = _SavingRam()

    def between(_: int) -> None:
        """Each save comes right after a plain copy: the first into new memory, the others into the same again."""
        state = _state(model)
        if copies:
            plain_seconds.append(_seconds(lambda: list(map(torch.Tensor.copy_, copies, state))))
        else:
            plain_seconds.append(_seconds(lambda: copies.extend(tensor.clone() for tensor in state)))
        ram.save_begins()

    model = Model(_WIDTH, _LAYERS, between)
    model.before_step = ram.wait_for_save  # In real use saves are minutes apart, so the last write is long over.
    fit(model, CumulusCallback(every_n_steps=1, keep_last=1), max_steps=_REPEATS + 2)
    stalls = [start - end for end, start in zip(model.ends, model.starts[1:], strict=False)]
    return {
        "parameters": sum(value.numel() for value in model.parameters()),
        "first_stall_seconds": stalls[0],
        "first_stall_per_plain_copy": stalls[0] / plain_seconds[0],
        "stall_seconds": statistics.median(stalls[1:]),
        "stall_per_plain_copy": statistics.median(stalls[1:]) / statistics.median(plain_seconds[1:]),
        "extra_ram_in_copies": ram.peak_bytes / sum(tensor.nbytes for tensor in copies),
    }


def _last_saves() -> Iterator[tuple[float, float]]:
    model = Model(_WIDTH, _LAYERS)
    for _ in range(_REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            model.between = lambda _: signal.raise_signal(signal.SIGTERM)
            fit(model, CumulusCallback(checkpoint_dir=folder), max_steps=2)
            ours = time.perf_counter() - model.ends[-1]
            yield ours, _seconds(lambda: model.trainer.save_checkpoint(Path(folder, "stock.ckpt")))


def _signal_to_durable() -> Figures:
    ours, stock = map(statistics.median, zip(*_last_saves(), strict=True))
    return {"signal_to_durable_seconds": ours, "stock_save_seconds": stock, "durable_per_stock_save": ours / stock}


def saving() -> Figures:
    """Ours runs from the signal until `fit` has ended, and includes fsync. The stock save has none."""
    return forked(_periodic_saves) | forked(_signal_to_durable)


def _seconds_to_first_batch(stop_at: int, stock: bool = False) -> float:
    def between(step: int) -> None:
        if step >= stop_at:
            signal.raise_signal(signal.SIGTERM)

    model, began = Model(between=between), time.perf_counter()
    if stock:
        fit(model, max_epochs=1, ckpt_path=str(max(Path("resume").rglob("*.ckpt"))))
    else:
        fit(model, CumulusCallback(checkpoint_dir="resume"), max_epochs=1)
    if model.global_step < stop_at or (stop_at > 1 and len(model.starts) not in (1, stop_at)):
        raise RuntimeError(f"The run did not resume: it took {len(model.starts)} steps.")
    return model.starts[0] - began


def resuming() -> Figures:
    """From building the trainer to the first batch, 90% into the epoch. Stock Lightning does not skip anything."""
    stop_at = _SAMPLES // _BATCH_SIZE * 9 // 10
    forked(_seconds_to_first_batch, stop_at)
    return {
        name: statistics.median(forked(_seconds_to_first_batch, stop_at, stock) for _ in range(_REPEATS))
        for name, stock in (("seconds", False), ("stock_seconds", True))
    }


PARTS = {part.__name__: part for part in (exactness, overhead, saving, resuming)}


@app.command(help=__doc__)
def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}. By default all.")] = None,
    as_json: JsonFlag = False,
) -> None:
    for name in parts or ():
        if name not in PARTS:
            raise InputError("part", name, "is not known", suggest(name, PARTS))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # The first optimizer of each process would.
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        os.chdir(scratch)
        os.environ.update(CUMULUS_HOME=scratch, CUMULUS_AUTO_SYNC="0")
        results = {name: {key: round(value, 3) for key, value in PARTS[name]().items()} for name in parts or PARTS}
    if as_json:
        print_json(results)
        return
    for name, figures in results.items():
        print(name, *(f"  {key.replace('_', ' '):<40}{value:,}" for key, value in figures.items()), sep="\n")


if __name__ == "__main__":
    run_app(app)
