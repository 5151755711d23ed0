"""Which linear layers get LoRA adapters."""

from collections.abc import Collection, Sequence

from cumulus.errors import InputError, suggest

# Each role under the names that the model families give it, so that "q_proj" also finds a fused projection.
_ATTENTION_INPUTS = ("qkv_proj", "query_key_value", "c_attn", "Wqkv", "qkv")
_SAME_LAYER = {
    "q_proj": ("query", "query_proj", "q", "q_lin", "to_q", *_ATTENTION_INPUTS),
    "k_proj": ("key", "key_proj", "k", "k_lin", "to_k", *_ATTENTION_INPUTS),
    "v_proj": ("value", "value_proj", "v", "v_lin", "to_v", *_ATTENTION_INPUTS),
    "o_proj": ("out_proj", "dense", "o", "out_lin", "to_out.0"),
    # A diffusion job's targets reach its trained text encoders too.
    **{f"to_{letter}": (f"{letter}_proj",) for letter in "qkv"},
    "to_out.0": ("out_proj",),
    # Transformers 5 renamed these in ViT and its kin.
    **{name: (f"{name[0]}_proj",) for name in ("query", "key", "value")},
    "gate_proj": ("gate_up_proj",),
    "up_proj": ("gate_up_proj", "fc1", "dense_h_to_4h", "c_fc"),
    "down_proj": ("fc2", "dense_4h_to_h"),
    "mlp": ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "fc1", "fc2", "dense_h_to_4h", "dense_4h_to_h"),
}


class Targets:
    """No `names` means no LoRA. Those that were only `assumed` are not the user's to be told about."""

    def __init__(self, names: Sequence[str], assumed: bool) -> None:
        self.names, self.assumed = names, assumed
        self._matches: dict[str, bool] = {}

    def adapts(self, layer: str, head: bool = False) -> bool:
        if "all-linear" in self.names and not head:
            return True
        if layer not in self._matches:
            self._matches[layer] = any(_is_named(layer, target) for target in self.names)
        return self._matches[layer]

    def check(self, layers: Collection[str], adapted: Collection[str]) -> list[str]:
        """As in PEFT, it is an error only if no target names one of the linear `layers`. The others get a note."""
        known = {layer.rpartition(".")[2] if layer.count(".") > 2 else layer for layer in layers}
        if self.names and not adapted:
            fix = suggest(self.names[0], known)
            raise InputError("lora_targets", " ".join(self.names), "name no layer of this model", fix)
        given = () if self.assumed else [name for name in self.names if name != "all-linear"]
        unmatched = [name for name in given if not any(_is_named(layer, name) for layer in adapted)]
        if not unmatched:
            return []
        listed = ", ".join(map(repr, unmatched))
        return [f"No linear layer is named {listed}, so LoRA is not counted there. {suggest(unmatched[0], known)}"]


def _is_named(layer: str, target: str) -> bool:
    names = (target, *_SAME_LAYER.get(target, ()))
    return any(f".{layer}".endswith(f".{name}") or name.endswith(f".{layer}") for name in names)
