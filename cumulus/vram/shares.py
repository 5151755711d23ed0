"""How a job's share of a GPU divides between PyTorch's allocator and what lies outside it."""

from cumulus.units import MIB

NCCL_BYTES = 500 * MIB
TOLERANCE_BYTES = 256 * MIB
"""How far over its share a job may be before it is stopped. Its context can grow after the cache has filled."""

# The CUDA context with lazily loaded kernels, by major compute capability. It grows with the number of
# multiprocessors, since each holds stack space for its threads.
_CONTEXT_MIB = {6: 300, 7: 300, 8: 500, 9: 700, 10: 800, 12: 600}


def context_bytes(major_capability: int) -> int:
    """A generation that is not known counts as the costliest."""
    return _CONTEXT_MIB.get(major_capability, max(_CONTEXT_MIB.values())) * MIB


def allocator_bytes(
    share_bytes: int,
    *,
    major_capability: int,
    uses_nccl: bool,
    outside_bytes: int | None = None,
    promised_bytes: int | None = None,
) -> int:
    """The most that the allocator may reserve.

    `outside_bytes` is what the driver says the process holds beside that, and `promised_bytes` is what the allocator
    was predicted to reserve. It gets that much, unless the job would be stopped for taking it.
    """
    usual = context_bytes(major_capability) + NCCL_BYTES * uses_nccl
    least = max(promised_bytes or 0, share_bytes // 2)
    if outside_bytes is None:
        return max(share_bytes - usual, least)
    # NCCL takes its buffers at the first collectives, when the cache may be full. A lower cap would not shrink it then.
    kept = max(outside_bytes, usual) if uses_nccl else outside_bytes
    return max(0, share_bytes - kept, min(least, share_bytes + TOLERANCE_BYTES // 2 - outside_bytes))
