"""Parameters that a checkpoint leaves out, because the script loads them again by itself."""

import zlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from cumulus.errors import CumulusError, InputError, suggest

Fingerprints = dict[str, int]
_COLUMNS = 4093


def fingerprint(tensor: Any) -> int:
    """A checksum of the bits that is the same on any device, and is computed where the tensor is, without a copy."""
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    octets = whole.detach().contiguous().reshape(-1).view(torch.uint8)
    words = octets.view(torch.int32) if octets.numel() % 4 == octets.storage_offset() % 4 == 0 else octets.int()
    rows, cut = divmod(words.numel(), _COLUMNS)
    table = words[cut:].view(rows, _COLUMNS)
    # Sums in one direction would miss rows that have changed places.
    parts = (words[:cut], table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32))
    mark = zlib.crc32(repr((tuple(whole.shape), str(whole.dtype))).encode())
    return zlib.crc32(torch.cat(parts).cpu().numpy().tobytes(), mark)


def choose(module: torch.nn.Module, patterns: Sequence[str], frozen: bool) -> Fingerprints:
    """The parameters that may be left out, as they are before any training."""
    if not patterns and not frozen:
        return {}
    parameters, saved = dict(module.named_parameters(remove_duplicate=False)), module.state_dict()
    names = {name for name, value in parameters.items() if frozen and not value.requires_grad}
    for pattern in patterns:
        if not (matches := {name for name in parameters if fnmatchcase(name, pattern)}):
            raise InputError("skip_parameters", pattern, "matches no parameter", suggest(pattern, parameters))
        names |= matches
    return {name: fingerprint(saved[name]) for name in sorted(names) if name in saved}


def leave_out(state_dict: dict[str, Any], candidates: Fingerprints) -> Fingerprints:
    """Remove those that are still as they were. One that has changed, such as an average of weights, must be saved."""
    same = {
        name: mark for name, mark in candidates.items() if name in state_dict and fingerprint(state_dict[name]) == mark
    }
    for name in same:
        del state_dict[name]
    return same


def fill(state_dict: dict[str, Any], left_out: Fingerprints, base: Mapping[str, Any]) -> None:
    state_dict.update({name: base[name] for name in left_out if name in base})


def verify(module: torch.nn.Module, left_out: Fingerprints, where: str) -> None:
    current = module.state_dict() if left_out else {}
    if changed := [
        name for name, mark in left_out.items() if name not in current or fingerprint(current[name]) != mark
    ]:
        raise CumulusError(
            f"{where} leaves out {len(left_out)} parameters, and this model's differ from those it was trained with "
            f"({len(changed)} do, such as {changed[0]!r}). Load the same base weights in the same precision, or set "
            "CUMULUS_RESUME=0 to start again."
        )
