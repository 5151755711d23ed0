"""The settings that only these models have."""

from dataclasses import dataclass

from cumulus_predictor.kinds.declaration import EITHER_HINTS, choice, count, switch


@dataclass(frozen=True, kw_only=True)
class LanguageSettings:
    head: str | None = choice("causal-lm masked-lm seq2seq classification none", hints=EITHER_HINTS)
    decoder_length: int | None = count("Target tokens of an encoder-decoder.", 2**25)
    variable_length: bool = switch("Batches are padded, up to the length.", features={"variable_length": bool})
    loss: str = choice(
        "standard chunked sum", default="standard", features={"chunked_loss": lambda loss: loss == "chunked"}
    )
