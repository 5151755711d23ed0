"""What a plan's settings come to for a pipeline."""

from typing import cast

from cumulus_predictor.kinds.diffusion.model import Pipeline
from cumulus_predictor.kinds.readers import DTYPE_BYTES
from cumulus_predictor.plan import Plan


def pipeline_of(plan: Plan) -> Pipeline:
    return cast(Pipeline, plan.model)


def latent_size(plan: Plan) -> tuple[int, int, int]:
    """Frames, height and width after the VAE."""
    frames, pixels = pipeline_of(plan).compression
    height, width = plan.image_shape
    return 1 + ((plan.workload.frames or 1) - 1) // frames, height // pixels, width // pixels


def frozen_itemsize(plan: Plan) -> int:
    """Text encoders and the VAE are cast to the type that the denoiser computes in."""
    return DTYPE_BYTES[plan.compute_dtype]


def vae_itemsize(plan: Plan) -> int:
    """Every VAE's config has `force_upcast`, but only the pipelines of SDXL and its kin act on it."""
    like_sdxl = plan.model.config.get("addition_embed_type") == "text_time"
    overflows = like_sdxl and plan.computes_in_fp16 and (pipeline_of(plan).vae or {}).get("force_upcast", True)
    return 4 if overflows else frozen_itemsize(plan)
