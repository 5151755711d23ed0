"""What was rehearsed for each submitted job. Beside the job's measured runs, it teaches what rehearsals miss here."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from cumulus.errors import CumulusError
from cumulus.storage.files import read_as, write_record
from cumulus.storage.home import Home
from cumulus_predictor.correction.evidence import Scope
from cumulus_predictor.correction.site import SiteModel
from cumulus_predictor.result import Estimate

FORMAT_VERSION = 1

_Result = TypeVar("_Result", bound=Estimate)

_SIZES = ("allocated_bytes", "reserved_bytes", "device_bytes", "required_bytes", "minimum_bytes")


@dataclass(frozen=True, kw_only=True)
class RehearsedJob:
    estimate: Estimate
    """Without anything learned from the site."""
    stack: str
    gpu: str | None
    torch: str

    @property
    def scope(self) -> Scope:
        """A rehearsal has seen the model's tensors, so what it misses is much the same for every architecture."""
        return Scope(
            family="rehearsed", stack=self.stack, trainer=None, gpu=self.gpu, torch=self.torch, transformers=None
        )

    def corrected(self, result: _Result, model: SiteModel) -> _Result:
        """What the allocator really held must be there, so the site's trees only ever add to it."""
        moved = model.corrected(result, self.scope, {})
        return moved if all(getattr(moved, name) >= getattr(result, name) for name in _SIZES) else result

    def remember(self, home: Home, fingerprint: str) -> None:
        sizes = {name: getattr(self.estimate, name) for name in _SIZES}
        record = {**vars(self), "estimate": {**sizes, "breakdown": dict(self.estimate.breakdown)}}
        with suppress(OSError):  # Without the note, its runs only teach nothing.
            write_record(_folder(home) / f"{fingerprint}.json", record, FORMAT_VERSION)


def rehearsed_jobs(home: Home, fingerprints: set[str | None]) -> dict[str | None, RehearsedJob]:
    """Those of the fingerprints that were rehearsed. A damaged note is passed over."""
    found: dict[str | None, RehearsedJob] = {}
    for path in _folder(home).glob("*.json"):
        with suppress(CumulusError, OSError):
            if path.stem in fingerprints and (job := read_as(_restored, path, FORMAT_VERSION)):
                found[path.stem] = job
    return found


def _restored(*, estimate: dict[str, Any], **others: Any) -> RehearsedJob:
    return RehearsedJob(estimate=Estimate(method="rehearsal", **estimate), **others)


def _folder(home: Home) -> Path:
    return home.predictor / "rehearsed"
