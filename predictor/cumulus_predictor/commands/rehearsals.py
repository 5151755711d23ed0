"""What `cumulus rehearse` does."""

import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from cumulus.errors import CumulusError
from cumulus.text.console import print_json
from cumulus.units import format_size
from cumulus_predictor.commands import report, text
from cumulus_predictor.commands.answers import TOO_SMALL_EXIT_CODE, judged
from cumulus_predictor.rehearsal.caveats import short_path
from cumulus_predictor.rehearsal.estimation import rehearse
from cumulus_predictor.rehearsal.largest import rehearse_largest
from cumulus_predictor.rehearsal.request import RehearsalRequest

_LONGEST_CODE = 70


def run(command: list[str], *, json: bool, largest: bool, multiple_of: int, **options: Any) -> int:
    """Print the answer, and return the exit status."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the command is ended with us.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    card = RehearsalRequest(command, **options).card
    if largest:
        found = rehearse_largest(command, multiple_of=multiple_of, progress=_announce, **options)
        answer = {**judged(found.estimate, card), "largest": found.value, "tried": found.tried}
    elif multiple_of != 1:
        raise CumulusError("--multiple-of is for a search. Leave it out, or add --largest.")
    else:
        answer = judged(rehearse(command, **options), card)
    is_open = not answer["is_complete"] and answer.get("verdict") != "too small"
    if is_open:  # The figures are only a floor.
        answer["gpus"] = {name: verdict for name, verdict in answer["gpus"].items() if verdict == "too small"}
        answer.pop("verdict", None)
    if json:
        print_json(answer)
    else:
        name = text.shortened(shlex.join(command))
        text.show([*report.one_estimate(name, answer, list(_lines(answer["lines"]))), *_largest(answer)])
    if is_open:
        raise CumulusError("The rehearsal did not settle, so the job needs at least that much. Its note says why.")
    return TOO_SMALL_EXIT_CODE if answer.get("verdict") == "too small" or answer.get("largest") == 0 else 0


def _announce(value: int) -> None:
    typer.echo(f"Rehearsing with {value:,}.", err=True)


def _lines(lines: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = []
    for line in lines:
        for indent, item in (("", line), *(("  ", inner) for inner in line["inside"])):
            place = f"{indent}{text.shortened(short_path(item['file'], Path.cwd()))}:{item['number']}"
            rows.append((format_size(item["size_bytes"]), place, item["code"][:_LONGEST_CODE]))
    if rows:
        yield "The lines that hold the most at the peak:"
        yield from text.columns(rows, right={0}, indent=2)
        yield ""


def _largest(answer: Mapping[str, Any]) -> Iterator[str]:
    if "largest" in answer:
        yield f"Largest value that fits: {answer['largest'] or 'none'}"
