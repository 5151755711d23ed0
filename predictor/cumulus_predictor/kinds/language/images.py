"""The images in a vision-language model's batch, as its processor would hand them over."""

import inspect
from typing import Any

import torch

from cumulus.errors import InputError
from cumulus_predictor.plan import Plan

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_OWN_TILING = ("llava_next", "llava_onevision")


def add_images(inputs: dict[str, torch.Tensor], model: Any, plan: Plan) -> None:
    """Each image's tokens take the place of text, so the sequence keeps its length."""
    ids, config, images = inputs["input_ids"], model.config, plan.workload.images or 0
    taken = inspect.signature(model.forward).parameters
    pixels, tokens = _pixels(model, plan, plan.batch_size * images, ids.device)
    if images * (tokens + 1) >= plan.sequence_length:
        problem = f"leaves no room for {images} image(s) of {tokens:,} tokens"
        fix = "Count the images' tokens in the length, or make the images smaller."
        raise InputError("sequence_length", plan.sequence_length, problem, fix)
    marks = [0, *[1] * tokens] * images
    marks += [0] * (plan.sequence_length - len(marks))
    is_image = torch.tensor([marks] * plan.batch_size, device=ids.device)
    inputs["input_ids"] = ids.masked_fill(is_image.bool(), config.image_token_id)
    inputs |= pixels | {name: is_image for name in _TOKEN_TYPES if name in taken}


def _pixels(model: Any, plan: Plan, count: int, device: torch.device) -> tuple[dict[str, torch.Tensor], int]:
    """The vision tower's inputs for `count` images, and the number of tokens that each becomes."""
    config, vision, taken = model.config, model.config.vision_config, inspect.signature(model.forward).parameters
    patch, merged = vision.patch_size, getattr(vision, "spatial_merge_size", getattr(config, "spatial_merge_size", 0))

    def noise(*shape: int) -> torch.Tensor:
        return torch.rand(shape, device=device, dtype=model.dtype)

    if merged:  # These towers take any size, in whole groups of patches.
        rows, columns = (-(-side // (patch * merged)) * merged for side in plan.image_shape)
        tokens = rows * columns // merged**2
        if "image_grid_thw" in taken:
            patches = noise(count * rows * columns, vision.in_channels * vision.temporal_patch_size * patch**2)
            grids = torch.tensor([[1, rows, columns]] * count, device=device)
            return {"pixel_values": patches, "image_grid_thw": grids}, tokens
        if "image_sizes" in taken:
            sizes = torch.tensor([[rows * patch, columns * patch]] * count, device=device)
            return {"pixel_values": noise(count, 3, rows * patch, columns * patch), "image_sizes": sizes}, tokens
    tokens = getattr(config, "mm_tokens_per_image", None) or getattr(config, "image_seq_length", 0)
    if not tokens or config.model_type.startswith(_OWN_TILING):
        problem = f"are not modelled for a {config.model_type} model"
        raise InputError("images", plan.workload.images, problem, f"Run {plan.rehearsal_command}.")
    side = vision.image_size  # The processor resizes every image to this.
    return {"pixel_values": noise(count, 3, *(side if isinstance(side, list | tuple) else (side, side)))}, tokens
