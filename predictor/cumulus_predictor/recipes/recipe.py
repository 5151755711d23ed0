"""A recipe that has been read: its workload, where each value came from, and what the workload leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cumulus_predictor.kinds.workload import SETTINGS, Workload
from cumulus_predictor.memory.timeline import PER_BATCH
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS, Gap
from cumulus_predictor.recipes.keys import KeyEntry
from cumulus_predictor.result import ALLOCATOR_CACHE, Estimate

# In 16 bits, and twice in fp32 for the loss.
_BYTES_PER_LOGIT = 10


@dataclass(frozen=True, kw_only=True)
class Recipe:
    tool: str
    workload: Workload
    sources: Mapping[str, str]
    """For each field of the workload that was set, the key or the default behind it."""
    left_out: tuple[Gap, ...]
    evaluation: KeyEntry | None
    """The size of its batches, if the job evaluates."""
    vocabulary_size: int
    notes: tuple[str, ...]
    files: tuple[Path, ...]
    rehearsal: str
    """The command that would size it with nothing left out."""

    @classmethod
    def of(cls, tool: str, draft: RecipeDraft, options: Mapping[str, Any]) -> "Recipe":
        """`options` are fields of the workload, and replace what was read."""
        workload = Workload.from_dict({**draft.values, **options})
        sources = draft.sources | {name: "an option" for name in options if name in SETTINGS and name != "gpu"}
        notes = draft.notes
        if workload.sharding not in (None, "none", "ddp") and "gpu_count" not in sources:
            notes = [*notes, "Nothing says over how many GPUs it is sharded, so one is counted. Give --gpu-count."]
        return cls(
            tool=tool,
            workload=workload,
            sources=sources,
            left_out=tuple(dict.fromkeys(draft.gaps)),
            evaluation=draft.evaluation,
            vocabulary_size=draft.config.get("vocab_size") or 0,
            notes=tuple(notes),
            files=tuple(draft.files),
            rehearsal=draft.rehearsal(workload.gpu_count),
        )

    def gaps(self, variation: Workload | None = None) -> list[Gap]:
        """A larger batch for evaluation is one too: it keeps no activations, but its logits can be the job's peak."""
        job = variation or self.workload
        if not self.evaluation or (more := self.evaluation.count(1) - (job.batch_size or 1)) <= 0:
            return list(self.left_out)
        answers = more * (2 if job.objective == "dpo" else 1)
        logits = answers * (job.sequence_length or 1) * self.vocabulary_size
        return [*self.left_out, Gap(self.evaluation.source, ADDS, logits * _BYTES_PER_LOGIT)]

    def widened(self, estimate: Estimate, variation: Workload | None = None) -> Estimate:
        """With room for the gaps, and a note that names them. Gaps of one effect share an allowance."""
        gaps, notes = self.gaps(variation), [*estimate.notes, *self.notes]
        share = sum(effect.widening for effect in {gap.effect for gap in gaps if not gap.allowance_bytes})
        extra = round(share * estimate.device_bytes) + sum(gap.allowance_bytes for gap in gaps)
        if gaps:
            keys = "; ".join(gap.key for gap in gaps)
            notes.append(f"Not modelled, so the bound is wider: {keys}. For the real figure, run `{self.rehearsal}`.")
        return replace(estimate, required_bytes=estimate.required_bytes + extra, notes=tuple(notes))

    def least_bytes(self, estimate: Estimate) -> int:
        """What the job needs even if every gap saves all that it can, and its samples are far below their cap."""
        freed = {part for gap in self.left_out for part in gap.effect.frees}
        freed.update(PER_BATCH if self.workload.variable_length else ())
        if not freed:
            return estimate.minimum_bytes
        kept = (size for part, size in estimate.breakdown.items() if part not in (*freed, ALLOCATOR_CACHE))
        return min(estimate.minimum_bytes, sum(kept))

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self.workload, name) for name in SETTINGS if name in self.sources}
        return {
            "tool": self.tool,
            "files": list(map(str, self.files)),
            "read": [
                {"setting": name, "value": list(value) if isinstance(value, tuple) else value, "source": source}
                for name, value in values.items()
                if (source := self.sources[name]) and value is not None
            ],
            "unmodelled": [{"key": gap.key, "effect": gap.effect.words} for gap in self.gaps()],
            "rehearse": self.rehearsal,
        }
