"""The losses that apply the head themselves, a part at a time, so that the whole logits never exist."""

from typing import NamedTuple

from cumulus_predictor.formula.ops import FP32
from cumulus_predictor.plan import Plan

_TILE_TOKENS, _TILE_WORDS = 4096, 32768


class HeadLoss(NamedTuple):
    """Sizes in bytes."""

    forward_scratch: tuple[int, ...]
    backward_scratch: tuple[int, ...]
    is_differentiated_early: bool
    """The gradients are made in the forward pass, and wait there. Otherwise a copy of the input is saved."""


def head_loss(plan: Plan, tokens: int, width: int, vocabulary: int, *, weight_size: int, trained: bool) -> HeadLoss:
    compute = plan.autocast_size or weight_size
    is_cast = compute != weight_size
    if plan.loss == "fused":  # Liger takes so many tokens at a time that their logits are about the input's size.
        parts = -(-vocabulary // width)
        rows = min(tokens, 1 << (-(-tokens // parts) - 1).bit_length())
        return HeadLoss((rows * vocabulary * compute, is_cast * vocabulary * width * compute), (), True)
    tile = min(tokens, _TILE_TOKENS) * _TILE_WORDS * compute, is_cast * min(vocabulary, _TILE_WORDS) * width * compute
    # TRL sums the gradients in fp32, and then casts them.
    sums = (tokens * width * FP32, trained * vocabulary * width * FP32) if weight_size < FP32 else ()
    return HeadLoss(tile, (*tile, *sums), False)
