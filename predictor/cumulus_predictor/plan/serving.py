"""What each GPU of an inference server keeps beside its share of the weights, as vLLM lays it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.readers import DTYPE_BYTES, read_count
from cumulus_predictor.kinds.workload import Workload

STEP_TOKENS = 8192
"""vLLM reads prompts so many tokens at a time, and sets the memory for that aside when it starts."""
_BLOCK_TOKENS = 64
_LARGEST_SIZE = 2**24
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ONE_FULL_LAYER_IN = {"gemma2": 2, "gemma3_text": 6}
_MEASURE_IT = "Start the server, and read the size of its cache in its log."


@dataclass(frozen=True)
class Server:
    cache_bytes: int
    copied_bytes: int
    """Weights of which each GPU holds more than its share."""
    sampling_bytes: int
    """The logits of one token for each request, in fp32."""


def server_of(workload: Workload, model: Model) -> Server:
    """For a workload whose gaps are filled."""
    sizes, gpus = _Sizes(model), workload.gpu_count
    requests, itemsize = workload.batch_size or 1, DTYPE_BYTES[workload.weights_dtype or "bf16"]
    hidden, heads = sizes.get("hidden_size", "n_embd"), sizes.get("num_attention_heads", "n_head")
    if heads % gpus:
        counts = ", ".join(str(count) for count in range(1, min(heads, 16) + 1) if heads % count == 0)
        raise InputError("gpu_count", gpus, f"does not divide the model's {heads} heads", f"Use one of: {counts}.")
    copied = hidden * sizes.get("num_local_experts", "num_experts", "n_routed_experts", default=0)  # The router.
    if latent := sizes.get("kv_lora_rank", default=0):  # Every GPU keeps all of a compressed cache.
        width = latent + sizes.get("qk_rope_head_dim", default=0)
        copied += hidden * (width + sizes.get("q_lora_rank", default=0))
    else:
        key_heads, head_size = _key_heads(sizes, heads), sizes.get("head_dim", default=hidden // heads)
        width = 2 * head_size * -(-key_heads // gpus)
        copied += hidden * (width - 2 * head_size * key_heads // gpus)
    token_bytes = width * (
        1 if workload.kv_cache_dtype == "fp8" else DTYPE_BYTES.get(workload.kv_cache_dtype or "", itemsize)
    )
    layers = _layer_types(sizes)
    tokens = requests * _whole_blocks(workload.sequence_length or 1)
    cache = layers.count(_FULL) * tokens * token_bytes
    if _SLIDING in layers:  # A window straddles one more block, and a step's new tokens come before any are dropped.
        windows = requests * (_whole_blocks(sizes.get("sliding_window")) + _BLOCK_TOKENS) + STEP_TOKENS
        cache += layers.count(_SLIDING) * min(tokens, windows) * token_bytes
    if _LINEAR in layers:
        cache += layers.count(_LINEAR) * requests * _recurrent_state_bytes(sizes) // gpus
    return Server(cache, len(layers) * copied * itemsize * (gpus > 1), 4 * requests * sizes.get("vocab_size"))


class _Sizes:
    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.config: Mapping[str, Any] = {**model.config, **(model.config.get("text_config") or {})}

    def get(self, *keys: str, default: int | None = None) -> int:
        """The first of `keys` that the config has."""
        for key in keys:
            if self.config.get(key):
                return read_count(key, self.config[key], _LARGEST_SIZE)
        if default is None:
            fix = "Use a config that has every size, as `AutoConfig.from_pretrained(...).to_dict()` does."
            raise InputError("model", self.name, f"has no {keys[0]}, which its KV cache depends on", fix)
        return default


def _key_heads(sizes: _Sizes, heads: int) -> int:
    config = sizes.config
    if config.get("new_decoder_architecture"):
        return sizes.get("num_kv_heads", default=heads)
    if config.get("multi_query", config["model_type"] in ("falcon", "gpt_bigcode")):
        return 1
    return sizes.get("num_key_value_heads", default=heads)


def _layer_types(sizes: _Sizes) -> list[str]:
    """A window counts only where the config says which layers have it."""
    config, depth = sizes.config, sizes.get("num_hidden_layers", "n_layer")
    types = [_FULL if name == "chunked_attention" else str(name) for name in config.get("layer_types") or ()]
    unknown = sorted(set(types) - {_FULL, _SLIDING, _LINEAR})
    unknown += [key for key in config if key.startswith(("mamba_", "ssm_", "state_size"))]
    if unknown:
        raise InputError("model", sizes.name, f"has layers whose cache is not modelled ({unknown[0]})", _MEASURE_IT)
    if types:
        return types
    period, other = sizes.get("full_attention_interval", default=1), _LINEAR
    if config.get("sliding_window") and config["model_type"] in _ONE_FULL_LAYER_IN:
        period, other = sizes.get("sliding_window_pattern", default=_ONE_FULL_LAYER_IN[config["model_type"]]), _SLIDING
    return [other if number % period else _FULL for number in range(1, depth + 1)]


def _recurrent_state_bytes(sizes: _Sizes) -> int:
    """A gated delta layer keeps a matrix for each head and the last inputs of its convolution, counted in fp32."""
    key_size, keys = sizes.get("linear_key_head_dim"), sizes.get("linear_num_key_heads")
    values = sizes.get("linear_num_value_heads") * sizes.get("linear_value_head_dim")
    return 4 * (values * key_size + (2 * keys * key_size + values) * sizes.get("linear_conv_kernel_dim"))


def _whole_blocks(tokens: int) -> int:
    return -(-tokens // _BLOCK_TOKENS) * _BLOCK_TOKENS
