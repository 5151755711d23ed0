"""The releases of torch and transformers that a workload runs on, as numbers to compare."""

import re

from cumulus.errors import InputError
from cumulus_predictor.kinds.workload import Workload

Version = tuple[int, int]

_CURRENT: Version = (99, 0)
# The transformers release that was current for each torch release, for records that name only torch.
_CONTEMPORARY = {0: 28, 1: 36, 2: 40, 3: 42, 4: 45, 5: 47, 6: 50, 7: 53, 8: 56, 9: 57}


def read_versions(workload: Workload) -> tuple[Version, Version]:
    """Of torch and of transformers."""
    torch = _version("torch_version", workload.torch_version)
    if workload.transformers_version or torch >= (2, 10):
        return torch, _version("transformers_version", workload.transformers_version)
    return torch, (4, _CONTEMPORARY[torch[1]] if torch >= (2, 0) else 25)


def _version(name: str, text: str | None) -> Version:
    if text is None:
        return _CURRENT
    if match := re.match(r"v?(\d{1,3})(?:[.,](\d{1,3}))?", text):
        return int(match[1]), int(match[2] or 0)
    raise InputError(name, text, "is not a version", "Write it like '2.5.1'.")
