"""The formula for many batch sizes and lengths at once: the same live tensors, without the allocator's replay.

Jobs that differ only in those two numbers make the same tensors in the same order, and each tensor's size is a
coefficient times a power of each. So the formula runs once, with two numbers so large that the powers can be read off
the length of each size in bits.
"""

import json
from collections.abc import Hashable
from copy import copy
from dataclasses import replace

import numpy as np

from cumulus_predictor import formula
from cumulus_predictor.formula.shapes import read_shape
from cumulus_predictor.memory.footprint import Footprint, without_replay
from cumulus_predictor.memory.sharding import distribute
from cumulus_predictor.memory.timeline import Peak
from cumulus_predictor.plan import Plan

_BITS = 96
_LENGTH, _BATCH = 2**_BITS, 2 ** (3 * _BITS)
_TERMS = 6
_FRACTION_BITS = 24
"""A coefficient may be below one, as when the tokens are shared out among experts."""
_MOST_KEPT = 8

_recent: dict[Hashable, "Sweep"] = {}


def sweep_key(plan: Plan) -> Hashable:
    """Equal for the plans that one `Sweep` serves."""
    model = plan.model
    varied = ("config", "batch_size", *(["sequence_length"] if _length_varies(plan) else []))
    settings = tuple(value for name, value in vars(plan.workload).items() if name not in varied)
    shape = read_shape(model.config) if plan.attention == "sdpa" and _length_varies(plan) else None
    masks_window = bool(shape and shape.window and plan.sequence_length >= shape.window)
    return settings, json.dumps([model.config, model.vae, model.text_encoders]), plan.batched, masks_window


def sweep_for(plan: Plan, key: Hashable) -> "Sweep":
    """The latest few are kept, because a search for the largest batch asks for one size at a time."""
    _recent[key] = sweep = _recent.pop(key, None) or Sweep(plan)
    if len(_recent) > _MOST_KEPT:
        del _recent[next(iter(_recent))]
    return sweep


def _length_varies(plan: Plan) -> bool:
    return not plan.model.is_diffusion and plan.loss != "chunked"


class Sweep:
    def __init__(self, plan: Plan) -> None:
        template = copy(plan)
        template.batch_size = _BATCH
        if _length_varies(plan):
            template.sequence_length = _LENGTH
            template.decoder_length = plan.workload.decoder_length or _LENGTH
        self._timeline = timeline = distribute(formula.timeline(template), plan)
        terms = [(size.bit_length() + _FRACTION_BITS) // _BITS for size in timeline.sizes]
        coefficients = [size / (1 << term * _BITS) for size, term in zip(timeline.sizes, terms, strict=True)]
        events = np.array(timeline.events)
        tensors = np.abs(events)
        self._changes = np.zeros((len(events), _TERMS))
        self._changes[np.arange(len(events)), np.array(terms)[tensors]] = (
            np.sign(events) * np.array(coefficients)[tensors]
        )
        self._kind_names, kinds = np.unique(timeline.kinds, return_inverse=True)
        self._kinds = kinds[tensors]
        # The peak comes after an allocation that no other follows.
        self._positions = np.flatnonzero((events > 0) & (np.append(events[1:], -1) < 0))
        self._live = self._changes.cumsum(axis=0)[self._positions]
        self._live_by_kind: dict[int, np.ndarray] = {}

    def footprint(self, plan: Plan) -> Footprint:
        batch, length = float(plan.batch_size), float(plan.sequence_length)
        powers = np.array([1, length, length**2, batch, batch * length, batch * length**2])
        position = int(self._positions[(self._live @ powers).argmax()])
        if position not in self._live_by_kind:
            self._live_by_kind[position] = totals = np.zeros((len(self._kind_names), _TERMS))
            np.add.at(totals, self._kinds[: position + 1], self._changes[: position + 1])
        sizes = map(round, (self._live_by_kind[position] @ powers).tolist())
        breakdown = {kind: size for kind, size in zip(self._kind_names.tolist(), sizes, strict=True) if size > 0}
        peak = Peak(sum(breakdown.values()), self._timeline.phase_at(position), breakdown)
        timeline = self._timeline
        return replace(without_replay(plan, peak, timeline.paged_bytes, timeline.delayed_bytes), notes=timeline.notes)
