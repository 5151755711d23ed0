"""Puts a remedy in the words of the config that the job came from."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cumulus.errors import CumulusError
from cumulus_predictor.commands.remedies import Remedy
from cumulus_predictor.commands.trials import Trials
from cumulus_predictor.estimation import estimate
from cumulus_predictor.recipes.recipe import Recipe
from cumulus_predictor.recipes.spelling import keys_for


def with_keys(
    remedy: Remedy, trials: Trials, *, tool: str, read: Callable[..., Recipe], options: Mapping[str, Any]
) -> Remedy:
    """A key can bring other defaults with it, so the edited config is read and estimated. Its figures are the remedy's.

    If it does worse than the remedy promises, the remedy stays in options. `read` is `read_file` for that config.
    """
    edits: dict[str, Any] = {}
    options, changes = dict(options), []
    for change in remedy.changes:
        keys = {} if change.workload.keys() & options.keys() else keys_for(tool, change.workload)
        edits |= keys
        options |= {} if keys else change.workload
        changes.append(replace(change, keys=keys))
    try:
        recipe = read(options, edits=edits)
        result = recipe.widened(estimate(recipe.workload))
    except CumulusError:
        return remedy
    if (verdict := result.verdict(trials.card.usable_bytes)) not in ("fits", remedy.verdict):
        return remedy
    # Where two changes set one key, as LoRA and 4 bits do, both show its last value.
    changes = [replace(change, keys={key: edits[key] for key in change.keys}) for change in changes]
    return Remedy(changes, verdict, result.minimum_bytes, result.required_bytes)
