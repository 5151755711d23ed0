"""The settings that only these models have."""

from dataclasses import dataclass

from cumulus_predictor.kinds.declaration import EITHER_HINTS, choice, count, switch


@dataclass(frozen=True, kw_only=True)
class LanguageSettings:
    head: str | None = choice("causal-lm masked-lm seq2seq classification none", hints=EITHER_HINTS)
    decoder_length: int | None = count("Target tokens of an encoder-decoder.", 2**25)
    variable_length: bool = switch("Batches are padded, up to the length.", features={"variable_length": bool})
    loss: str = choice(
        "standard chunked fused tiled sum",
        "Fused is Liger's, and tiled is TRL's own.",
        default="standard",
        features={"chunked_loss": lambda loss: loss == "chunked"},
    )
    liger: bool = switch("Liger's kernels run the norms, the feed-forward layers, the positions and the loss.")
    objective: str = choice("sft dpo grpo", "Under DPO a sample is a pair of answers.", default="sft")
    reference_model: str | None = choice("resident cached", "DPO's; cached if its scores are computed beforehand.")
    images: int | None = count("Images in each sample of a vision-language model.", 2**10)
    kv_cache_dtype: str | None = choice("bf16 fp16 fp8", "In serving.")
