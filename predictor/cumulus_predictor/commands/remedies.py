"""The cheapest changes that make a job run on a GPU that is too small for it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cumulus_predictor.commands.trials import Changes, Trials
from cumulus_predictor.kinds.settings import USUAL_LORA_RANK
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.result import Verdict

_GOALS: tuple[Verdict, ...] = ("tight", "fits")
_MOST_PARTS = 1024
_GPU_COUNTS = (2, 4, 8, 16, 32, 64)
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Change:
    description: str
    workload: Changes
    saving_bytes: int = 0
    """How much it lowers `allocated_bytes`, given the remedy's other changes."""
    keys: Changes = field(default_factory=dict)
    """The same change in a trainer's config, if the job came from one that has keys for it."""

    @property
    def options(self) -> str:
        """As `cumulus predict` takes it."""
        named = ((name.replace("_", "-"), value) for name, value in self.workload.items())
        flags = {True: "--{}", False: "--no-{}"}
        return " ".join(flags[value].format(n) if type(value) is bool else f"--{n} {value}" for n, value in named)


@dataclass(frozen=True)
class Remedy:
    changes: list[Change]
    verdict: Verdict
    minimum_bytes: int
    required_bytes: int

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "changes": [{**vars(change), "options": change.options} for change in self.changes]}


def remedies(trials: Trials) -> list[Remedy]:
    """The cheapest way to run at all and, if that leaves no margin, the cheapest way to fit with one."""
    job = replace(trials.workload, **trials.estimate.assumed)
    ladder = [*_free_changes(job), *_slower_changes(job), *_deeper_changes(job, trials.card.half_dtype)]
    if not trials.traced and (found := _climb(trials, ladder)):
        return found
    # A model may refuse a change, as a user's own module does checkpointing, and with it every rung above.
    while None in (estimates := trials.estimates(_accumulated(ladder)[1:], quick=True)):
        del ladder[estimates.index(None)]
    return _climb(trials, ladder)


def _climb(trials: Trials, ladder: list[Change]) -> list[Remedy]:
    found: list[Remedy] = []
    for goal in _GOALS:
        if not (found and found[0].verdict == "fits") and (remedy := _remedy(trials, ladder, goal)):
            found.append(remedy)
    return found


def _remedy(trials: Trials, ladder: list[Change], goal: Verdict) -> Remedy | None:
    # Quick estimates lead the search. What a full one then contradicts is not chosen again.
    while chosen := _with_fewest_batches(trials, _cheapest(trials, ladder, goal), goal):
        if trials.reaches(_merged(chosen), goal):
            break
    else:
        return None
    (final,) = filter(None, trials.estimates([_merged(chosen)]))
    changes = [replace(change, saving_bytes=_saving(trials, change, chosen)) for change in chosen]
    return Remedy(changes, final.verdict(trials.card.usable_bytes), final.minimum_bytes, final.required_bytes)


def _saving(trials: Trials, change: Change, chosen: list[Change]) -> int:
    # Quantised weights cannot be trained without adapters, so those are judged on the weights as they were.
    others = _merged([other for other in chosen if other is not change])
    if "lora_rank" in change.workload:
        others.pop("quantization", None)
    before, after = trials.estimates([others, others | change.workload], quick=True)
    return before.allocated_bytes - after.allocated_bytes if before and after else 0


def _cheapest(trials: Trials, ladder: list[Change], goal: Verdict) -> list[Change]:
    """Climb the ladder only as far as it takes, and then leave out each rung that is not needed."""
    steps = _accumulated(ladder)
    height = bisect_left(steps, True, key=lambda step: trials.reaches(step, goal, quick=True))
    chosen = ladder[:height] if height < len(steps) else []
    for change in reversed(chosen[:-1]):
        if trials.reaches(_merged(rest := [other for other in chosen if other is not change]), goal, quick=True):
            chosen = rest
    return chosen


def _with_fewest_batches(trials: Trials, chosen: list[Change], goal: Verdict) -> list[Change]:
    """The ladder splits the batch into single samples. Larger parts are faster, if there is room for them."""
    if not (smaller := next((change for change in chosen if "batch_size" in change.workload), None)):
        return chosen
    whole = trials.workload.batch_size or 1
    sizes = sorted({-(-whole // parts) for parts in range(2, min(whole, _MOST_PARTS) + 1)} | {1}, reverse=True)
    options = [[_split(trials.workload, size) if change is smaller else change for change in chosen] for size in sizes]
    first = bisect_left(
        options, True, hi=len(options) - 1, key=lambda it: trials.reaches(_merged(it), goal, quick=True)
    )
    return options[first]


def _merged(changes: Sequence[Change]) -> Changes:
    return {name: value for change in changes for name, value in change.workload.items()}


def _accumulated(changes: Sequence[Change]) -> list[Changes]:
    """No change, the first, the first two, and so on."""
    return [_merged(changes[:count]) for count in range(len(changes) + 1)]


def _free_changes(job: Workload) -> Iterator[Change]:
    """These leave the results and the speed about as they are."""
    if job.keeps_outputs:
        yield Change("Free each step's outputs before the next", {"keeps_outputs": False})
    if job.keeps_gradients:
        yield Change("Free the gradients instead of zeroing them", {"keeps_gradients": False})
    if job.late_zero_grad:
        yield Change("Free the gradients before the forward pass", {"late_zero_grad": False})
    if job.optimizer_implementation == "foreach":
        yield Change("Use the fused optimizer", {"optimizer_implementation": "fused"})
    if job.attention == "eager":
        yield Change("Use SDPA attention", {"attention": "sdpa"})
    if job.mode == "training" and job.head == "causal-lm" and job.loss == "standard":
        yield Change("Compute the loss in chunks", {"loss": "chunked"})
    if job.mode == "training" and (cached := [n for n in ("text_encoder", "vae") if getattr(job, n) == "resident"]):
        yield Change("Encode the data set beforehand", dict.fromkeys(cached, "cached"))


def _slower_changes(job: Workload) -> Iterator[Change]:
    if (job.batch_size or 1) > 1:
        yield _split(job, 1)
    if job.mode == "training" and not job.gradient_checkpointing:
        yield Change("Recompute activations", {"gradient_checkpointing": True})
    if job.mode == "training" and job.gpu_count > 1 and job.sharding not in ("fsdp", "fsdp2", "zero3"):
        yield Change("Shard the model over the GPUs", {"sharding": "fsdp"})


def _split(job: Workload, size: int) -> Change:
    if job.mode != "training":
        return Change(f"Use batches of {size}", {"batch_size": size})
    steps = min(-(-(job.batch_size or 1) * job.gradient_accumulation // size), 2**24)
    return Change(f"Accumulate {steps} batches of {size}", {"batch_size": size, "gradient_accumulation": steps})


def _deeper_changes(job: Workload, half: str) -> Iterator[Change]:
    """These change the numbers that the job computes, or the hardware that it needs."""
    frozen, wide = job.mode != "training" or job.lora_rank, job.weights_dtype in ("fp32", "fp64")
    if wide and frozen:
        yield Change("Load the frozen weights in 16 bits", {"weights_dtype": half})
    elif job.weights_dtype == "fp32" and job.autocast_dtype in (None, "none"):
        yield Change("Use mixed precision", {"autocast_dtype": half})
    if job.mode == "training" and job.optimizer in ("adam", "adamw", "paged-adamw"):
        yield Change("Keep the optimizer's state in 8 bits", {"optimizer": "adamw-8bit"})
    if not frozen:
        yield Change(
            "Train LoRA adapters only", {"lora_rank": USUAL_LORA_RANK, **({"weights_dtype": half} if wide else {})}
        )
    if job.quantization in ("none", "int8"):
        yield Change("Quantise the frozen weights to 4 bits", {"quantization": "nf4-dq"})
    for count in _GPU_COUNTS:
        if count > job.gpu_count and job.mode == "training":
            yield Change(f"Shard the model over {count} GPUs", {"gpu_count": count, "sharding": "fsdp"})
        elif job.gpu_count < count <= _GPUS_IN_A_NODE and job.mode == "serving":
            yield Change(f"Split the model over {count} GPUs", {"gpu_count": count})
