"""A submitted job as it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.placement.records import Request, Share

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Job:
    """Written once, at submit. What changes afterwards is the backend's to keep."""

    job_id: str
    name: str
    spec: JobSpec
    """With `requirements` complete, and `env` emptied."""
    backend_options: dict[str, Any] = field(default_factory=dict)
    """Those of its options that only the backend understands."""
    start_folder: str = "."
    """Where in the snapshot it runs. `script` is relative to this."""
    project_root: str | None = None
    """The project that the snapshot is of, if it is of a whole one."""
    submitted_at: float
    python: str
    fingerprint: str
    request: Request
    sizing: str
    """How the GPU memory in `request` was arrived at."""
    estimate: dict[str, Any] | None = None
    workload: dict[str, Any] | None = None
    grace_seconds: float
    simulated: bool = False
    env_names: list[str] = field(default_factory=list)
    """The variables that were given in `env` or swept, and not just inherited."""
    container_runtime: str | None = None
    container_options: list[str] = field(default_factory=list)
    array_id: str | None = None
    task_index: int = 0
    sweep_point: dict[str, str] = field(default_factory=dict)

    @property
    def storage_url(self) -> str | None:
        return self.spec.storage and f"{self.spec.storage.rstrip('/')}/{self.job_id}"

    def to_record(self) -> tuple[dict[str, Any], int]:
        """With its format version, which is the oldest that can hold it. Options are stored side by side."""
        record = {**vars(self), "request": as_dict(self.request)}
        record["spec"] = spec = {**vars(self.spec), **record.pop("backend_options")}
        for name in ("rehearse", "project", "cwd", "data"):  # These have done their work.
            del spec[name]
        if self.spec.command or self.spec.after or self.project_root or not self.spec.attach:
            return record, FORMAT_VERSION
        del spec["command"], spec["after"], spec["attach"], record["start_folder"], record["project_root"]
        return record, 1

    @classmethod
    def from_record(cls, spec: dict[str, Any], request: dict[str, Any], **others: Any) -> "Job":
        shared = JobSpec.among(spec)
        own = {name: value for name, value in spec.items() if name not in vars(shared)}
        return cls(spec=shared, backend_options=own, request=request_from_dict(request), **others)


def as_dict(record: Request | Share) -> dict[str, Any]:
    """`dataclasses.asdict` copies deeply, and this is done for each task of an array."""
    return {name: getattr(record, name) for name in record.__slots__}


def request_from_dict(values: Mapping[str, Any]) -> Request:
    return Request(**{**values, "gpu_models": tuple(values["gpu_models"])})
