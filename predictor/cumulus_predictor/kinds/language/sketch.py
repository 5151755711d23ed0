"""A plausible transformer for a job that gave only a few of its sizes."""

from collections.abc import Mapping
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.kinds.readers import read_count

MODEL_TYPE = "hints"

_WIDTH_PER_LAYER = 128
_HEAD_SIZE = 64
_USUAL_VOCABULARY = 32_000
_LARGEST_VOCABULARY = 262_144
_SMALLEST_LLAMA_LIKE = 10**9


def transformer(hints: Mapping[str, Any], parameters: int | None) -> dict[str, Any]:
    """A config with the hinted sizes and, if it is given, the hinted number of parameters.

    A block has about 12 x hidden^2 parameters, and what the blocks leave over is taken to be the vocabulary.
    Models from a billion parameters up are drawn like Llama, and smaller ones like GPT-2 with a fused GELU.
    """
    layers, hidden, heads, vocabulary = (
        read_count(key, hints[key], 2**24) if hints.get(key) else 0
        for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    )
    if not parameters and not (layers and hidden):
        problem = "does not say how large the model is"
        raise InputError("model_architecture", dict(hints), problem, "Add total_params, or num_layers and hidden_dim.")
    if parameters and not hidden:
        width = (parameters / (12 * layers)) ** (1 / 2) if layers else (parameters * _WIDTH_PER_LAYER / 12) ** (1 / 3)
        step = heads or _HEAD_SIZE
        hidden = max(1, int(0.97 * width) // step) * step
    blocks = 12 * hidden**2
    if parameters and not layers:
        layers = max(1, round(max(parameters - _USUAL_VOCABULARY * hidden, parameters / 2) / blocks))
    parameters = parameters or layers * blocks + (vocabulary or _USUAL_VOCABULARY) * hidden
    large = parameters >= _SMALLEST_LLAMA_LIKE
    tables = 2 if large else 1
    if not vocabulary:
        vocabulary = (parameters - layers * blocks) // (tables * hidden)
        least = min(_USUAL_VOCABULARY, parameters // (4 * tables * hidden))
        vocabulary = max(2, least, min(vocabulary, _LARGEST_VOCABULARY))
    mlp_parameters = (parameters - tables * vocabulary * hidden) // layers - 4 * hidden**2
    inner = max(hidden, mlp_parameters // ((3 if large else 2) * hidden))
    heads = heads or max(1, hidden // _HEAD_SIZE)
    if large:
        sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
        return {"model_type": "llama", **sizes, "intermediate_size": inner, "vocab_size": vocabulary}
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_inner": inner, "n_positions": 512}
    return {"model_type": "gpt2", **sizes, "vocab_size": vocabulary, "activation_function": "gelu"}
