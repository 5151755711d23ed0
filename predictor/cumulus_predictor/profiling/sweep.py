"""Which workloads are measured, and what becomes of each."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from cumulus.errors import CumulusError, InputError, suggest
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.units import format_size
from cumulus_predictor.estimation import estimate
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan import Plan
from cumulus_predictor.profiling.bench import Bench, Hardware, TimeIsUpError
from cumulus_predictor.result import Estimate

LOOPS = ("plain", "lightning")

Status = Literal["measured", "out of memory", "stand-in", "known", "skipped", "failed", "not reached"]

# A run near the card's limit teaches something even if it fails. One far beyond it only takes time.
_WORTH_TRYING = 1.2
# The jobs imitate the allocations of the others, and an imitation's figures are no measurement.
_REAL = {
    "quantization": ("none",),
    "attention": (None, "eager", "sdpa"),
    "optimizer": (None, "adam", "adamw", "sgd", "sgd-momentum", "none"),
    "sharding": (None, "none"),
    "gpu_count": (1,),
    "mode": ("training", "inference"),
    "loss": ("standard", "chunked", "sum"),
    "objective": ("sft",),
    "liger": (False,),
    "torch_compile": (False,),
}


@dataclass(frozen=True)
class Case:
    workload: Workload
    loop: str = "plain"

    def __post_init__(self) -> None:
        if self.loop not in LOOPS:
            raise InputError("loop", self.loop, "is not known", suggest(self.loop, LOOPS))
        if self.loop == "lightning" and (self.workload.mode != "training" or self.workload.optimizer == "none"):
            raise InputError("loop", self.loop, "needs an optimizer to step", "Use 'plain'.")

    def to_dict(self) -> dict[str, Any]:
        return {**self.workload.to_dict(), "loop": self.loop}


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    reason: str | None = None
    predicted: Estimate | None = None
    profile: Profile | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "workload": self.case.to_dict(),
            "status": self.status,
            "reason": self.reason,
            "predicted": self.predicted and self.predicted.to_dict(),
            "profile": self.profile and self.profile.to_dict(),
        }


def measure_all(cases: Sequence[Case], seconds: float, *, again: bool = False) -> Iterator[Outcome]:
    """An outcome for each case, in order. A measured profile is in the history before it is yielded."""
    history = History()
    known = set() if again else {profile.id for profile in history.profiles()}
    done = 0
    with closing(Bench(deadline=time.monotonic() + seconds)) as bench:
        try:
            machine = bench.machine()
            for case in cases:
                try:
                    outcome = _measure(case, bench, machine, known)
                except CumulusError as error:
                    outcome = Outcome(case, "failed", str(error))
                history.add([outcome.profile] if outcome.profile else [])
                done += 1
                yield outcome
        except TimeIsUpError:
            pass
    yield from (Outcome(case, "not reached") for case in cases[done:])


def _measure(case: Case, bench: Bench, machine: Hardware, known: set[str]) -> Outcome:
    for name, real in _REAL.items():
        if (value := getattr(case.workload, name)) not in real:
            return Outcome(case, "skipped", f"{name} {value} is measured only in a real job.")
    workload = _as_it_will_run(case, machine)
    if workload.quantization != "none":
        return Outcome(case, "skipped", "A quantised checkpoint is measured only in a real job.")
    if "bf16" in (workload.weights_dtype, workload.autocast_dtype) and not machine.has_bf16:
        return Outcome(case, "skipped", "This GPU has no bf16.")
    identity = hashlib.sha256(json.dumps([workload.to_dict(), case.loop], sort_keys=True).encode()).hexdigest()[:32]
    if identity in known:
        return Outcome(case, "known", "The history has it, on this GPU and with these libraries.")
    predicted = estimate(workload)
    if predicted.minimum_bytes > _WORTH_TRYING * machine.total_bytes:
        return Outcome(case, "skipped", f"It needs about {format_size(predicted.minimum_bytes)}.", predicted)
    profile = bench.measure(workload, case.loop)
    if profile is None:
        raise CumulusError("It ran, but used no GPU.")
    profile = replace(profile, id=identity, workload=workload.to_dict())
    if profile.is_stand_in:
        ending = "ran out of memory" if profile.oom else "ran it"
        reason = f"A stand-in GPU {ending}. That is no measurement, and is not kept."
        return Outcome(case, "stand-in", reason, predicted, profile)
    return Outcome(case, "out of memory" if profile.oom else "measured", None, predicted, profile)


def _as_it_will_run(case: Case, machine: Hardware) -> Workload:
    """With nothing left open, so that the profile says exactly what was measured."""
    actual: dict[str, Any] = {
        "gpu": machine.gpu_name,
        "torch_version": machine.versions["torch"],
        "transformers_version": machine.versions.get("transformers"),
    }
    if case.loop == "lightning":
        actual |= {"drops_outputs": True, "late_zero_grad": True, "keeps_outputs": False, "keeps_gradients": False}
    if case.workload.model and (folder := Path(case.workload.model)).exists():
        actual["model"] = str(folder.absolute())
    plan = Plan(replace(case.workload, **actual))
    if plan.model.sketched:
        raise CumulusError("Hints do not say enough to build a model. Name one, or give its config.")
    return plan.workload
