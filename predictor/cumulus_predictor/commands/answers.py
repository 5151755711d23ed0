"""What `cumulus predict` does, for one workload and for a table."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from cumulus.errors import CumulusError, InputError
from cumulus.text.console import ERROR_EXIT_CODE, print_json
from cumulus_predictor.catalogue.cards import Card
from cumulus_predictor.catalogue.gpus import COMMON_GPUS, require_gpu
from cumulus_predictor.commands import report, text, workloads
from cumulus_predictor.commands.columns import unknown_beside_assumed
from cumulus_predictor.commands.remedies import Remedy, remedies
from cumulus_predictor.commands.trials import Trials
from cumulus_predictor.estimation import estimate_all
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.recipes.invocation import CONFIG_SUFFIXES
from cumulus_predictor.result import Estimate

if TYPE_CHECKING:
    from cumulus_predictor.recipes.recipe import Recipe

TOO_SMALL_EXIT_CODE = 1

_ROWS_WITHOUT_NOTICE = 20
_ROWS_AT_A_TIME = 500
_WARNINGS_SHOWN = 5
# The formula makes tens of thousands of small objects, which the collector would otherwise walk again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def run(options: Mapping[str, Any], *, table: Path | None, factory: str | None, as_json: bool) -> int:
    """Print the answer, and return the exit status."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # A sweep's products are small, and idle threads would spin.
    given = workloads.from_options(options)
    card = Card.named(given["gpu"]) if "gpu" in given else None
    if card:
        given["gpu"] = card.model
    sources = [
        name for name, value in (("MODEL", given.get("model")), ("--from", table), ("--trace", factory)) if value
    ]
    if len(sources) > 1:
        raise CumulusError(f"{sources[0]} and {sources[1]} both say what to predict. Give one of them.")
    if "parameters" in given and sources and not table:
        raise CumulusError(f"{sources[0]} and --parameters both give the model's size. Give one of them.")
    if options["quick"] and not table:
        raise CumulusError("--quick is for a table. Leave it out, or add --from FILE.")
    files = {"accelerate": options["accelerate_config"], "deepspeed": options["deepspeed"]}
    if given.get("model", "").lower().endswith(CONFIG_SUFFIXES):
        from cumulus_predictor.commands.config_edits import with_keys
        from cumulus_predictor.recipes.reading import read_file

        read: Callable[..., Recipe] = partial(read_file, Path(given.pop("model")).expanduser(), **files)
        recipe = read(given)
        spell = partial(with_keys, tool=recipe.tool, read=read, options=given)
        return _answer_one(recipe.workload, None, card, options["advice"], as_json, recipe, spell)
    if any(files.values()):
        raise CumulusError("--accelerate-config and --deepspeed go with a YAML config. Otherwise use --sharding.")
    if table:
        return _answer_table(table, given, card, options["quick"], as_json)
    if not sources and "parameters" not in given:
        raise CumulusError(
            "Nothing to predict. Give a MODEL such as llama-3.1-8b, --from FILE or --trace FILE.py:NAME."
        )
    return _answer_one(Workload.from_dict(given), factory, card, options["advice"], as_json)


def judged(estimate: Estimate, card: Card | None) -> dict[str, Any]:
    """The estimate, with its verdicts on the common GPUs and on that card."""
    answer = estimate.to_dict()
    answer["gpus"] = {name: estimate.verdict(require_gpu(name).usable_bytes) for name in COMMON_GPUS}
    if card:
        answer |= {"gpu": card.name, "usable_bytes": card.usable_bytes, "verdict": estimate.verdict(card.usable_bytes)}
    return answer


def _answer_one(
    workload: Workload,
    factory: str | None,
    card: Card | None,
    advice: bool,
    as_json: bool,
    recipe: "Recipe | None" = None,
    spell: Callable[[Remedy, Trials], Remedy] = lambda remedy, _: remedy,
) -> int:
    (estimate,) = estimate_all([workload], factory=factory)
    if isinstance(estimate, CumulusError):
        raise estimate
    estimate = recipe.widened(estimate) if recipe else estimate
    answer = judged(estimate, card) | ({"config": recipe.to_dict()} if recipe else {})
    too_small = answer.get("verdict") == "too small"
    if not as_json:  # The advice takes many more estimates, and the verdict need not wait for it.
        text.show(report.one_estimate(factory or workload.model or "a transformer", answer))
    if card and advice:
        trials = Trials(workload, estimate, card, factory, recipe.widened if recipe else None)
        if trials.traced:
            typer.echo("Tracing variations of the job, which can take minutes. --no-advice skips that.", err=True)
        tight = trials.largest_batch("tight")
        answer["largest_batch_size"] = {"fits": tight and trials.largest_batch("fits", limit=tight), "tight": tight}
        answer["remedies"] = [spell(remedy, trials).to_dict() for remedy in remedies(trials)] if too_small else []
        if not as_json:
            text.show(list(report.advice(answer)))
    if as_json:
        print_json(answer)
    return TOO_SMALL_EXIT_CODE if too_small else 0


def _answer_table(path: Path, given: dict[str, Any], card: Card | None, quick: bool | None, as_json: bool) -> int:
    rows = workloads.read_rows(path)
    if not rows:
        raise InputError("file", str(path), "holds no workloads", "Add one a row, under the header.")
    answers: dict[int, dict[str, Any]] = {}
    readable: dict[int, Workload] = {}
    warnings: dict[str, None] = {}
    for index, row in enumerate(rows):
        try:
            readable[index] = workloads.row_workload(row, path, given)
        except CumulusError as error:
            answers[index] = {"error": f"{row.place}: {error}"}
    if len(readable) > _ROWS_WITHOUT_NOTICE and sys.stderr.isatty():
        typer.echo(f"Estimating {len(readable):,} rows.", err=True)
    for index, result in zip(readable, _estimates(list(readable.values()), quick), strict=True):
        if isinstance(result, CumulusError):
            answers[index] = {"error": f"{rows[index].place}: {result}"}
        else:
            answers[index] = result.to_dict() | ({"verdict": result.verdict(card.usable_bytes)} if card else {})
            if warning := unknown_beside_assumed(rows[index].ignored, result.assumed):
                answers[index]["notes"].append(warning)
                warnings[warning] = None
    for warning in list(warnings)[:_WARNINGS_SHOWN] if as_json else ():  # As text, the notes are shown anyway.
        typer.echo(f"Warning: {warning}", err=True)
    ordered = [answers[index] for index in range(len(rows))]
    if as_json:
        print_json(ordered)
    else:
        text.show(report.many_estimates([row.values.get("model", "") for row in rows], ordered))
    if failed := sum("error" in answer for answer in ordered):
        typer.echo(f"{failed:,} of {text.counted(len(rows), 'row')} could not be answered.", err=True)
    if failed == len(rows) or (failed and card):
        return ERROR_EXIT_CODE
    return TOO_SMALL_EXIT_CODE if any(answer.get("verdict") == "too small" for answer in ordered) else 0


def _estimates(jobs: list[Workload], quick: bool | None) -> Iterator[Estimate | CumulusError]:
    """The predictor takes the quick way for a long list by itself, so to prevent that it is given short ones."""
    if quick is not False:
        yield from estimate_all(jobs, quick=bool(quick))
        return
    for start in range(0, len(jobs), _ROWS_AT_A_TIME):
        yield from estimate_all(jobs[start : start + _ROWS_AT_A_TIME])
