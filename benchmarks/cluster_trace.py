"""Reading Alibaba's 2023 GPU trace (Weng et al., "Beware of Fragmentation", USENIX ATC 2023), and files like it."""

import csv
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import InputError
from cumulus.units import MIB
from cumulus_scheduler.placement import Gpu, Node, Request

PUBLISHED_AT = "github.com/hkust-adsl/kubernetes-scheduler-simulator, in data/csv"

# The trace asks for thousandths of a GPU whatever its model, so every card is given the same memory.
MILLI_BYTES = 16 * MIB
CARD_BYTES = 1000 * MILLI_BYTES

KINDS: dict[str, Callable[[Request], bool]] = {
    "no-gpu": lambda request: not request.gpu_count,
    "sharing": lambda request: bool(request.vram_bytes),
    "multi-gpu": lambda request: request.gpu_count > 1,
    "typed": lambda request: bool(request.gpu_models),
}

_LARGEST_NUMBER = 10**9
_MOST_GPUS = 64


@dataclass(frozen=True)
class Task:
    columns: dict[str, str]
    request: Request
    gpu_milli: int
    """Over all of its GPUs."""


def read_nodes(path: Path) -> list[Node]:
    """The nodes in order of name, which is how the published policies break ties."""
    nodes: dict[str, Node] = {}
    for where, row in _rows(path, ("sn", "cpu_milli", "memory_mib", "gpu", "model")):
        if not row["sn"] or row["sn"] in nodes:
            raise InputError(f"{where}: sn", row["sn"], "is empty or repeated", "Give each node a name of its own.")
        gpus = tuple(Gpu(str(i), row["model"], CARD_BYTES) for i in range(_number(where, row, "gpu", _MOST_GPUS)))
        if gpus and not row["model"]:
            raise InputError(f"{where}: node", row["sn"], "has GPUs of no model", "Name the model, or remove the row.")
        cpu_milli, ram_bytes = _number(where, row, "cpu_milli"), _number(where, row, "memory_mib") * MIB
        nodes[row["sn"]] = Node(row["sn"], gpus, cpu_milli, ram_bytes)
    if not any(node.gpus for node in nodes.values()):
        raise InputError("nodes", str(path), "has no GPUs", "List at least one node with a GPU.")
    return [nodes[name] for name in sorted(nodes)]


def read_tasks(path: Path) -> list[Task]:
    tasks = []
    for where, row in _rows(path, ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")):
        count, milli = _number(where, row, "num_gpu", _MOST_GPUS), _number(where, row, "gpu_milli", 1000)
        if count and not milli:
            raise InputError(f"{where}: gpu_milli", milli, "asks for none of a GPU", "Use 1 to 1000, or num_gpu 0.")
        request = Request(
            gpu_count=count,
            vram_bytes=milli * MILLI_BYTES if count and milli < 1000 else None,
            cpu_milli=_number(where, row, "cpu_milli"),
            ram_bytes=_number(where, row, "memory_mib") * MIB,
            gpu_models=tuple(sorted({model.strip() for model in row.get("gpu_spec", "").split("|")} - {""})),
        )
        tasks.append(Task(row, request, count * milli))
    if not any(task.gpu_milli for task in tasks):
        raise InputError("tasks", str(path), "has no GPU tasks", "List at least one task with num_gpu above 0.")
    return tasks


def remix(tasks: Sequence[Task], mix: str) -> list[Task]:
    """A variant of the list, always the same one. With "sharing=60", tasks of that kind are 60% of it."""
    kind, _, percent = mix.partition("=")
    if kind not in KINDS or percent not in map(str, range(101)):
        fix = f"Write it like sharing=60, with one of {', '.join(KINDS)} and a whole number from 0 to 100."
        raise InputError("--mix", mix, "is not a kind of task and a percentage", fix)
    generator, wanted = random.Random(0), round(len(tasks) * int(percent) / 100)
    mixed: list[Task] = []
    for of_kind, count in ((True, wanted), (False, len(tasks) - wanted)):
        pool = [task for task in tasks if KINDS[kind](task.request) == of_kind]
        if count and not pool:
            raise InputError("--mix", mix, "needs tasks of a kind that the list lacks", "Use another task list.")
        mixed += generator.choices(pool, k=count)
    if not any(task.gpu_milli for task in mixed):
        raise InputError("--mix", mix, "leaves no GPU task", "Use another percentage.")
    return mixed


def _rows(path: Path, required: tuple[str, ...]) -> Iterator[tuple[str, dict[str, str]]]:
    fix = f"Use a comma-separated file with the header on top, like those at {PUBLISHED_AT}."
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.reader(file, strict=True)
            rows = (cells for cells in ([cell.strip() for cell in row] for row in reader) if any(cells))
            header = [name.lower() for name in next(rows, [])]
            if unclear := [name for name in required if header.count(name) != 1]:
                raise InputError("file", str(path), f"needs exactly one column each of {', '.join(unclear)}", fix)
            for cells in rows:
                where = f"{path}, line {reader.line_num}"
                if len(cells) != len(header):
                    raise InputError(f"{where}: row", cells, f"does not have {len(header)} cells", fix)
                yield where, dict(zip(header, cells, strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError("file", str(path), f"is not CSV in UTF-8 ({error})", fix) from error


def _number(where: str, row: dict[str, str], column: str, largest: int = _LARGEST_NUMBER) -> int:
    text = row[column].removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= largest):
        raise InputError(
            f"{where}: {column}", row[column], "is not valid", f"Use a whole number from 0 to {largest:,}."
        )
    return int(text)
