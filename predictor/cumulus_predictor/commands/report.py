"""The answers of `cumulus predict` as text. It shows what `--json` holds, and nothing else."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import typer

from cumulus.text.console import printable
from cumulus.units import format_size
from cumulus_predictor.commands import text
from cumulus_predictor.commands.trials import LARGEST_BATCH

Answer = Mapping[str, Any]

_COLOURS = {"fits": "green", "tight": "yellow", "too small": "red"}
_FIGURES = {
    "allocated": "live tensors",
    "reserved": "held by PyTorch's allocator",
    "device": "shown by nvidia-smi",
    "minimum": "the least that runs it, on a GPU of its own",
    "required": "the upper bound, which a shared GPU reserves",
}


def one_estimate(name: str, answer: Answer, details: Sequence[str] = ()) -> list[str]:
    size = {figure: format_size(answer[f"{figure}_bytes"]) for figure in _FIGURES}
    phase = f", peak in the {answer['peak_phase']} phase" if answer["peak_phase"] else ""
    heading = typer.style(f"{printable(name)}: {size['device']} per GPU", bold=True)
    largest = max(answer["breakdown"].values())
    parts = [(kind, format_size(part), text.bar(part / largest)) for kind, part in answer["breakdown"].items() if part]
    lines = [
        f"{heading} (range {size['minimum']} to {size['required']}; by {answer['method']}{phase})",
        "",
        *text.columns(parts, right={1}, indent=2),
        "",
        *text.columns([(figure, size[figure], meaning) for figure, meaning in _FIGURES.items()], right={1}, indent=2),
        "",
        *details,
        *(_config(answer["config"]) if "config" in answer else ()),
    ]
    if answer["assumed"]:
        lines.append(f"Assumed: {text.settings(answer['assumed'])}")
    lines += [printable(f"Note: {note}") for note in answer["notes"]]
    if ids := answer["learned_from"]:
        lines.append(printable(f"Learned from these runs in `cumulus history`: {' '.join(map(text.short_id, ids))}"))
    for verdict, colour in _COLOURS.items():
        if names := [gpu for gpu, its in answer["gpus"].items() if its == verdict]:
            lines.append(f"{typer.style(verdict.capitalize(), fg=colour)}: {', '.join(names)}")
    return [*lines, "", _on_card(answer)] if "verdict" in answer else lines


def _config(config: Answer) -> Iterator[str]:
    yield printable(f"Read as a config of {config['tool']}, from {', '.join(config['files'])}:")
    rows = [(text.settings({item["setting"]: item["value"]}), item["source"]) for item in config["read"]]
    yield from text.columns([(text.shortened(setting), source) for setting, source in rows], indent=2)
    if config["unmodelled"]:
        yield "Not modelled:"
        yield from text.columns([(gap["key"], gap["effect"]) for gap in config["unmodelled"]], indent=2)
    yield ""


def _on_card(answer: Answer) -> str:
    usable, verdict = answer["usable_bytes"], answer["verdict"]
    detail = {
        "fits": f"with {format_size(usable - answer['required_bytes'])} to spare",
        "tight": "so give the job the whole GPU",
        "too small": f"by {format_size(answer['minimum_bytes'] - usable)}",
    }[verdict]
    word = typer.style(verdict, fg=_COLOURS[verdict], bold=True)
    doubt = " What is not modelled may change that." if answer.get("config", {}).get("unmodelled") else ""
    return f"{answer['gpu']} ({format_size(usable)} usable): {word}, {detail}.{doubt}"


def advice(answer: Answer) -> Iterator[str]:
    yield f"Largest batch size: {_batch_sizes(**answer['largest_batch_size'])}."
    if not answer["largest_batch_size"]["tight"] and not answer["remedies"] and answer["verdict"] == "too small":
        yield "No usual change makes it run there. It needs shorter samples, a smaller model or a larger GPU."
    for remedy in answer["remedies"]:
        outcome = "fit" if remedy["verdict"] == "fits" else "run, tightly"
        span = f"{format_size(remedy['minimum_bytes'])} to {format_size(remedy['required_bytes'])}"
        yield f"\nThe cheapest changes to make it {outcome} ({span}):"
        rows = [
            (c["description"], _saving(c["saving_bytes"]), _keys(c["keys"]) or c["options"]) for c in remedy["changes"]
        ]
        yield from text.columns(rows, indent=2)


def _keys(keys: Answer) -> str:
    return ", ".join(f"{key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items())


def _saving(size_bytes: int) -> str:
    return f"saves {format_size(size_bytes)}" if size_bytes > 0 else "wastes less in the cache"


def _batch_sizes(fits: int, tight: int) -> str:
    if fits == tight:
        return f"{fits:,} or more" if fits == LARGEST_BATCH else f"{fits:,}" if fits else "none"
    return f"{fits:,}, or {tight:,} if tight will do" if fits else f"{tight:,}, which is tight"


def many_estimates(names: Sequence[object], answers: Sequence[Answer]) -> list[str]:
    judged = any("verdict" in answer for answer in answers)
    rows = [["ROW", "MODEL", *map(str.upper, _FIGURES), "METHOD", "VERDICT" if judged else ""]]
    for number, (name, answer) in enumerate(zip(map(str, names), answers, strict=True), start=1):
        sizes = ["" if "error" in answer else format_size(answer[f"{figure}_bytes"]) for figure in _FIGURES]
        rows.append([str(number), text.shortened(name), *sizes, answer.get("method", ""), answer.get("verdict", "")])
    header, *lines = text.columns(rows, right={0, *range(2, 2 + len(_FIGURES))})
    errors = (f"  Error: {printable(answer['error'])}" if "error" in answer else "" for answer in answers)
    return [header, *(line + error for line, error in zip(lines, errors, strict=True)), *_notes_by_row(answers)]


def _notes_by_row(answers: Sequence[Answer]) -> Iterator[str]:
    """Each once, since a note may say that part of a model is missing from its row's figures."""
    numbers: dict[str, list[int]] = {}
    for number, answer in enumerate(answers, start=1):
        is_wide = answer.get("assumed", {}).get("weights_dtype") == "fp32"
        for note in (*["fp32 weights are assumed."] * is_wide, *answer.get("notes", ())):
            numbers.setdefault(note, []).append(number)
    for note, (first, *others) in numbers.items():
        yield printable(f"Row {first}{f' and {len(others):,} more' if others else ''}: {note}")
