"""What a measured run is evidence for: the jobs that are like it, and only if it says what it ran."""

from collections.abc import Mapping
from dataclasses import dataclass

from cumulus_predictor.memory.timeline import OPTIMIZER_STATE, WEIGHTS
from cumulus_predictor.plan import Plan

SIZES = ("batch_size", "sequence_length", "image_size", "frames")
"""Against a guess at one of these, a run's error would be the guess's and not the formula's."""
CHOICES = ("weights_dtype", "optimizer", "attention", "lora_targets")
"""A run that leaves one of these open says nothing of a job that states it."""
CIRCUMSTANCES = ("trainer", "gpu", "torch", "transformers")
"""Either a run or a job may leave these open."""
DIMENSIONS = ("family", "stack", *CIRCUMSTANCES)

_SURELY_THERE = 0.9


@dataclass(frozen=True, kw_only=True)
class Scope:
    family: str
    """The architecture, such as llama."""
    stack: str
    """What is trained, how the weights are packed, and how they are spread over GPUs."""
    trainer: str | None
    gpu: str | None
    torch: str | None
    transformers: str | None
    assumed: tuple[str, ...] = ()
    """Of `CHOICES`."""

    @classmethod
    def of(cls, plan: Plan) -> "Scope":
        job = plan.workload
        tuning = "lora" if plan.lora_rank else "full"
        return cls(
            family=plan.model.architecture,
            stack=f"{job.mode} {tuning} {plan.quantization} {job.sharding or 'none'}",
            trainer=None if "trainer" in plan.assumed else job.trainer,
            gpu=plan.gpu.name if plan.gpu.memory_mib else job.gpu,
            torch=job.torch_version and "{}.{}".format(*plan.torch),
            transformers=job.transformers_version and "{}.{}".format(*plan.transformers),
            assumed=guessed(plan, CHOICES),
        )

    def assumes_no_more_than(self, job: "Scope") -> bool:
        return set(self.assumed) <= set(job.assumed)

    def may_be(self, job: "Scope") -> bool:
        """Whether nothing that is known of this run and of that job tells them apart."""
        pairs = ((getattr(self, name), getattr(job, name)) for name in DIMENSIONS)
        return self.assumes_no_more_than(job) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def guessed(plan: Plan, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name in plan.assumed and name not in plan.model.settled)


def is_described(plan: Plan) -> bool:
    """Whether a run of it can teach anything about other jobs."""
    return not (plan.model.sketched or guessed(plan, SIZES))


def least_bytes(plan: Plan, breakdown: Mapping[str, int]) -> int:
    """No finished run of the plan can have held less, whatever it really used for the settings that it leaves open."""
    if plan.model.sketched:
        return 0
    held = breakdown.get(WEIGHTS, 0) + ("optimizer" not in plan.assumed) * breakdown.get(OPTIMIZER_STATE, 0)
    may_be_narrower = "weights_dtype" in plan.assumed and plan.workload.weights_dtype == "fp32"
    return round(_SURELY_THERE * held / (1 + may_be_narrower))
