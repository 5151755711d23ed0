"""What the trees may look at: settings and computed shares. Only a site's trees also see names, such as the GPU's."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from cumulus_predictor.correction.evidence import DIMENSIONS, Scope
from cumulus_predictor.kinds.workload import SETTINGS
from cumulus_predictor.memory.footprint import Footprint
from cumulus_predictor.memory.timeline import ACTIVATIONS, BACKWARD_SCRATCH, LOGITS, WEIGHTS
from cumulus_predictor.plan import Plan
from cumulus_predictor.result import Estimate

QUANTITIES = ("allocated", "reserved", "device")

SHIPPED_MODEL = Path(__file__).with_name("model.json")
_OF_SETTINGS = {
    feature: (name, derive) for name, setting in SETTINGS.items() for feature, derive in setting.features.items()
}
FEATURES = tuple(dict.fromkeys([*json.loads(SHIPPED_MODEL.read_bytes())["features"], *_OF_SETTINGS]))
"""Trees know a feature by its position, so new ones come after those of the shipped model."""


def features(plan: Plan, footprint: Footprint) -> dict[str, list[float]]:
    """One row for each quantity.

    The row for allocated bytes leaves out all that depends on batch and length. Its correction is then the same
    for every batch size, so the estimate cannot fall as the batch grows.
    """
    breakdown = footprint.peak.breakdown
    lasting = {
        **setting_features(plan),
        plan.model.kind: True,
        "traced": footprint.method == "trace",
        "capability": plan.gpu.capability[0],
        "log_weights": round(math.log2(1 + breakdown.get("weights", 0))),
    }
    transient = sum(breakdown.get(kind, 0) for kind in (ACTIVATIONS, LOGITS, BACKWARD_SCRATCH))
    sizes = {
        "log_bytes": math.log2(footprint.reserved_bytes),
        "activation_share": transient / footprint.allocated_bytes,
        "cache_share": 1 - footprint.allocated_bytes / footprint.reserved_bytes,
        "context_share": footprint.context_bytes / footprint.device_bytes,
    }
    whole = as_row(lasting | sizes)
    return {"allocated": as_row(lasting), "reserved": whole, "device": whole}


def setting_features(plan: Plan) -> dict[str, float]:
    return {feature: float(derive(getattr(plan.workload, name))) for feature, (name, derive) in _OF_SETTINGS.items()}


def site_features(quantity: str, estimate: Estimate, scope: Scope, settings: Mapping[str, float]) -> dict[str, float]:
    """By name, with each part of the breakdown. As in `features`, allocated bytes get none that grow with the batch."""
    names = {f"{name}={getattr(scope, name)}": 1.0 for name in DIMENSIONS}
    lasting = {**settings, **names, "log_weights": round(math.log2(1 + estimate.breakdown.get(WEIGHTS, 0)))}
    if quantity == "allocated":
        return lasting
    shares = {f"share of {part}": size / estimate.device_bytes for part, size in estimate.breakdown.items()}
    return {**lasting, **shares, "log_bytes": math.log2(estimate.device_bytes)}


def as_row(known: Mapping[str, float]) -> list[float]:
    """What is not known is 0."""
    return [float(known.get(name, 0)) for name in FEATURES]


def computed_bytes(footprint: Footprint) -> dict[str, int]:
    return dict(
        zip(QUANTITIES, (footprint.allocated_bytes, footprint.reserved_bytes, footprint.device_bytes), strict=True)
    )
