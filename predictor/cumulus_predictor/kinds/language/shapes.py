"""Reads a transformers config as the handful of facts that decide its memory. One function per family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.formula.layers import ACTIVATIONS
from cumulus_predictor.kinds.readers import read_count

_LARGEST_SIZE = 2**24
_MOST_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    inner: int
    vocabulary: int
    kv_heads: int
    head_size: int
    causal: bool = True
    decoder_layers: int = 0
    """Above zero for an encoder-decoder."""
    tied: bool = True
    embedding_width: int = 0
    """Set where embeddings are narrower than the blocks, and projected in and out."""
    learned_positions: int = 0
    longest: int = 0
    """The most tokens that the model is built for."""
    token_types: int = 0
    relative_positions: bool = False
    rotary: float = 0.0
    patch: int = 0
    """Above zero for a vision transformer."""

    norm: str = "layer"
    layout: str = "pre"
    """Where the norms are: pre, post, sandwich (both), parallel (one for both branches) or parallel-split."""
    embedding_norm: bool = False
    qk_norm: bool = False
    activation: str = "gelu"
    attention_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    """Two names mean one projection for query, key and value together."""
    mlp_names: tuple[str, ...] = ("fc1", "fc2")
    gated: bool = False
    qkv_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    head_bias: bool = False
    experts: int = 0
    experts_per_token: int = 0

    attention_dropout: bool = False
    residual_dropout: bool = False
    embedding_dropout: bool = False
    activation_dropout: bool = False
    fp32_softmax: bool = False
    window: int | None = None
    windowed_share: float = 1.0
    caps_scores: bool = False
    caps_logits: bool = False
    scales_branches: bool = False
    family: str = ""


class _Config:
    """A config's values, checked, with the library's defaults for those that it leaves out."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def size(self, key: str, default: int | None = None, largest: int = _LARGEST_SIZE) -> int:
        value = self.values.get(key)
        if value is not None:
            return read_count(key, value, largest)
        if default is None:
            raise InputError("config", self.values.get("model_type"), f"has no {key}", "Use the whole config.json.")
        return default

    def on(self, key: str, default: float = False) -> bool:
        return bool(self.values.get(key, default))

    def shape(
        self,
        layers: str = "num_hidden_layers",
        hidden: str = "hidden_size",
        heads: str = "num_attention_heads",
        inner: str = "intermediate_size",
        /,
        **facts: Any,
    ) -> Shape:
        width, head_count = self.size(hidden), self.size(heads)
        if head_count > width:
            raise InputError(heads, head_count, f"is more than {hidden} {width}", "Check the two values.")
        defaults: dict[str, Any] = {
            "layers": self.size(layers),
            "hidden": width,
            "heads": head_count,
            "inner": self.size(inner, 4 * width),
            "vocabulary": self.size("vocab_size", 0 if "patch" in facts else None),
            "kv_heads": self.size("num_key_value_heads", head_count),
            "head_size": self.size("head_dim", width // head_count),
            "longest": self.size("max_position_embeddings", self.size("n_positions", 0), 2**40),
            "family": self.values["model_type"],
        }
        facts["tied"] = self.on("tie_word_embeddings", facts.get("tied", True))
        return Shape(**{**defaults, **facts})

    def text(self, key: str, default: str) -> str:
        return str(self.values.get(key) or default)

    def rotary(self, key: str, default: float) -> float:
        nested = self.values.get("rope_parameters")
        fallback = nested.get("partial_rotary_factor", default) if isinstance(nested, dict) else default
        value = self.values.get(key) or fallback
        return float(value) if isinstance(value, int | float) and 0 < value <= 1 else default

    def window(self, default: int | None = None) -> int | None:
        return self.size("sliding_window", default, 2**40) if self.on("sliding_window", default or 0) else None


def _llama(config: _Config, tied: bool = False) -> Shape:
    return config.shape(
        tied=tied,
        rotary=1.0,
        norm="rms",
        activation=config.text("hidden_act", "silu"),
        mlp_names=("gate_proj", "up_proj", "down_proj"),
        gated=True,
        qkv_bias=config.on("attention_bias"),
        output_bias=config.on("attention_bias"),
        mlp_bias=config.on("mlp_bias"),
        attention_dropout=config.on("attention_dropout"),
        fp32_softmax=True,
    )


def _qwen3(config: _Config) -> Shape:
    return replace(_llama(config), qk_norm=True, head_size=config.size("head_dim", 128))


def _mixtral(config: _Config) -> Shape:
    return replace(
        _llama(config),
        mlp_names=("w1", "w3", "w2"),
        experts=config.size("num_local_experts", 8, _MOST_EXPERTS),
        experts_per_token=config.size("num_experts_per_tok", 2, _MOST_EXPERTS),
        window=config.window(),
    )


def _qwen3_moe(config: _Config) -> Shape | None:
    if config.on("mlp_only_layers") or config.size("decoder_sparse_step", 1) > 1:
        return None
    return replace(
        _llama(config),
        qk_norm=True,
        inner=config.size("moe_intermediate_size"),
        experts=config.size("num_experts", config.size("num_local_experts", 128, _MOST_EXPERTS), _MOST_EXPERTS),
        experts_per_token=config.size("num_experts_per_tok", 8, _MOST_EXPERTS),
    )


def _phi3(config: _Config) -> Shape:
    return replace(
        _llama(config),
        attention_names=("qkv_proj", "o_proj"),
        mlp_names=("gate_up_proj", "down_proj"),
        residual_dropout=config.on("resid_pdrop"),
        window=config.window(),
    )


def _gemma(config: _Config) -> Shape:
    return replace(_llama(config, tied=True), norm="gemma", activation="gelu", head_size=config.size("head_dim", 256))


def _gemma2(config: _Config) -> Shape:
    return replace(
        _gemma(config),
        layout="sandwich",
        window=config.window(4096),
        windowed_share=1 / 2,
        caps_scores=config.on("attn_logit_softcapping", True),
        caps_logits=config.on("final_logit_softcapping", True),
    )


def _gemma3(config: _Config) -> Shape:
    return replace(
        _gemma2(config),
        qk_norm=True,
        windowed_share=5 / 6,
        caps_scores=False,
        caps_logits=config.on("final_logit_softcapping"),
    )


def _phi(config: _Config) -> Shape:
    return config.shape(
        tied=False,
        rotary=config.rotary("partial_rotary_factor", 0.5),
        layout="parallel",
        activation=config.text("hidden_act", "gelu_new"),
        attention_names=("q_proj", "k_proj", "v_proj", "dense"),
        head_bias=True,
        attention_dropout=config.on("attention_dropout"),
        residual_dropout=config.on("resid_pdrop"),
        embedding_dropout=config.on("embd_pdrop"),
        fp32_softmax=True,
    )


def _gpt2(config: _Config, activation: str = "gelu_new") -> Shape:
    return config.shape(
        *("n_layer", "n_embd", "n_head", "n_inner"),
        learned_positions=config.size("n_positions", 1024),
        activation=config.text("activation_function", activation),
        attention_names=("c_attn", "c_proj"),
        mlp_names=("c_fc", "c_proj"),
        attention_dropout=config.on("attn_pdrop", 0.1),
        residual_dropout=config.on("resid_pdrop", 0.1),
        embedding_dropout=config.on("embd_pdrop", 0.1),
    )


def _gpt_bigcode(config: _Config) -> Shape:
    shape = _gpt2(config, "gelu_pytorch_tanh")
    return replace(shape, kv_heads=1 if config.on("multi_query", True) else shape.heads, fp32_softmax=True)


def _gpt_neox(config: _Config) -> Shape:
    return config.shape(
        tied=False,
        rotary=config.rotary("rotary_pct", 0.25),
        layout="parallel-split" if config.on("use_parallel_residual", True) else "pre",
        activation=config.text("hidden_act", "gelu"),
        attention_names=("query_key_value", "dense"),
        mlp_names=("dense_h_to_4h", "dense_4h_to_h"),
        attention_dropout=config.on("attention_dropout"),
        residual_dropout=config.on("hidden_dropout"),
        embedding_dropout=config.on("hidden_dropout"),
        fp32_softmax=True,
    )


def _falcon(config: _Config) -> Shape | None:
    if config.on("alibi") or not config.on("parallel_attn", True):
        return None
    heads, new = config.size("num_attention_heads"), config.on("new_decoder_architecture")
    return config.shape(
        inner=config.size("ffn_hidden_size", 4 * config.size("hidden_size")),
        kv_heads=config.size("num_kv_heads", heads) if new else 1 if config.on("multi_query", True) else heads,
        rotary=1.0,
        layout="parallel-split" if new else "parallel",
        attention_names=("query_key_value", "dense"),
        mlp_names=("dense_h_to_4h", "dense_4h_to_h"),
        **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), config.on("bias")),
        fp32_softmax=True,
    )


def _opt(config: _Config) -> Shape:
    hidden = config.size("hidden_size")
    narrow = config.size("word_embed_proj_dim", hidden)
    return config.shape(
        inner=config.size("ffn_dim", 4 * hidden),
        embedding_width=narrow if narrow != hidden else 0,
        learned_positions=config.size("max_position_embeddings", 2048) + 2,
        layout="pre" if config.on("do_layer_norm_before", True) else "post",
        activation=config.text("activation_function", "relu"),
        attention_names=("q_proj", "k_proj", "v_proj", "out_proj"),
        attention_dropout=config.on("attention_dropout"),
        residual_dropout=config.on("dropout", 0.1),
        fp32_softmax=True,
    )


def _biogpt(config: _Config) -> Shape:
    return config.shape(
        learned_positions=config.size("max_position_embeddings", 1024) + 2,
        activation=config.text("hidden_act", "gelu"),
        attention_names=("q_proj", "k_proj", "v_proj", "out_proj"),
        attention_dropout=config.on("attention_probs_dropout_prob", 0.1),
        **dict.fromkeys(("residual_dropout", "embedding_dropout"), config.on("hidden_dropout_prob", 0.1)),
    )


def _bert(config: _Config) -> Shape:
    return config.shape(
        causal=False,
        learned_positions=config.size("max_position_embeddings", 512),
        token_types=config.size("type_vocab_size", 2),
        layout="post",
        embedding_norm=True,
        activation=config.text("hidden_act", "gelu"),
        attention_names=("query", "key", "value", "dense"),
        mlp_names=("dense", "dense"),
        head_bias=True,
        attention_dropout=config.on("attention_probs_dropout_prob", 0.1),
        **dict.fromkeys(("residual_dropout", "embedding_dropout"), config.on("hidden_dropout_prob", 0.1)),
    )


def _distilbert(config: _Config) -> Shape:
    return config.shape(
        *("n_layers", "dim", "n_heads", "hidden_dim"),
        causal=False,
        learned_positions=config.size("max_position_embeddings", 512),
        layout="post",
        embedding_norm=True,
        activation=config.text("activation", "gelu"),
        attention_names=("q_lin", "k_lin", "v_lin", "out_lin"),
        mlp_names=("lin1", "lin2"),
        head_bias=True,
        attention_dropout=config.on("attention_dropout", 0.1),
        **dict.fromkeys(("residual_dropout", "embedding_dropout"), config.on("dropout", 0.1)),
    )


def _t5(config: _Config) -> Shape:
    projection = config.text("feed_forward_proj", "relu")
    gated = config.on("is_gated_act", projection.startswith("gated"))
    dropouts = ("attention_dropout", "residual_dropout", "embedding_dropout", "activation_dropout")
    return config.shape(
        *("num_layers", "d_model", "num_heads", "d_ff"),
        causal=False,
        head_size=config.size("d_kv", 64),
        decoder_layers=config.size("num_decoder_layers", config.size("num_layers")),
        relative_positions=True,
        norm="t5",
        activation=config.text("dense_act_fn", "gelu_new" if projection == "gated-gelu" else projection.split("-")[-1]),
        attention_names=("q", "k", "v", "o"),
        mlp_names=("wi_0", "wi_1", "wo") if gated else ("wi", "wo"),
        gated=gated,
        **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), False),
        **dict.fromkeys(dropouts, config.on("dropout_rate", 0.1)),
    )


def _vit(config: _Config) -> Shape:
    return config.shape(
        causal=False,
        patch=config.size("patch_size", 16),
        activation=config.text("hidden_act", "gelu"),
        attention_dropout=config.on("attention_probs_dropout_prob"),
        **dict.fromkeys(("residual_dropout", "embedding_dropout"), config.on("hidden_dropout_prob")),
        fp32_softmax=True,
    )


def _clip_text(config: _Config) -> Shape:
    return config.shape(
        learned_positions=config.size("max_position_embeddings", 77),
        activation=config.text("hidden_act", "quick_gelu"),
        attention_names=("q_proj", "k_proj", "v_proj", "out_proj"),
        fp32_softmax=True,
    )


_FAMILIES: dict[str, Callable[[_Config], Shape | None]] = {
    "llama": _llama,
    "mistral": lambda config: replace(_llama(config), window=config.window(4096)),
    "qwen2": lambda config: replace(_llama(config), qkv_bias=True),
    "qwen3": _qwen3,
    "granite": lambda config: replace(_llama(config), scales_branches=True),
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "phi": _phi,
    "gpt2": _gpt2,
    "gpt_bigcode": _gpt_bigcode,
    "gpt_neox": _gpt_neox,
    "falcon": _falcon,
    "opt": _opt,
    "biogpt": _biogpt,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), _bert),
    "distilbert": _distilbert,
    "t5": _t5,
    "vit": _vit,
    "clip_text_model": _clip_text,
}


def read_shape(config: Mapping[str, Any]) -> Shape | None:
    """None for an architecture, or a variant of one, that the formula does not know."""
    reader = _FAMILIES.get(str(config.get("model_type")))
    shape = reader(_Config(config)) if reader and not config.get("add_cross_attention") else None
    return shape if shape and shape.activation in ACTIVATIONS else None
