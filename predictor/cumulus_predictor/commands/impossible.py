"""Finds imported rows whose figures are below what their workload must hold."""

from collections.abc import Mapping

from cumulus.profiles.profile import Profile
from cumulus.units import format_size
from cumulus_predictor import formula
from cumulus_predictor.correction.evidence import least_bytes
from cumulus_predictor.estimation import footprints, guarded
from cumulus_predictor.experience.readings import figures, is_below
from cumulus_predictor.memory.footprint import Footprint
from cumulus_predictor.plan import Plan


def too_small(profiles: Mapping[str, Profile], plans: Mapping[str, Plan]) -> dict[str, str]:
    """What is wrong, by the same keys. A row that would need a trace passes: every later use checks it again."""
    known = {key: plan for key, plan in plans.items() if guarded(formula.knows, plan) is True}
    problems = {}
    for (key, plan), footprint in zip(known.items(), footprints(list(known.values()), quick=True), strict=True):
        least = least_bytes(plan, footprint.peak.breakdown) if isinstance(footprint, Footprint) else 0
        if is_below(profiles[key], least):
            problems[key] = (
                f"A peak of {format_size(min(figures(profiles[key])))} is impossible: this workload keeps at "
                f"least {format_size(least)} on each GPU. Add the figure's unit, as in '71234 MiB', or the setting "
                "that explains it, such as quantization or sharding."
            )
    return problems
