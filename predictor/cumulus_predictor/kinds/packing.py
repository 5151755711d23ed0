"""How quantised weights are stored, by a setting's name or as a checkpoint's `quantization_config` says."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from cumulus_predictor.kinds.readers import read_count

BITSANDBYTES = ("nf4", "nf4-dq", "int8")
_SPARING_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "ignore")
# Each packs only the layers that it lists, or each layer in its own way.
_SELECTING_KEYS = ("modules_in_block_to_quantize", "modules_to_convert", "dynamic", "dequantize")
_NEVER_PACKED = re.compile(r"(lm_head|embed_tokens|norm|\bgate|router)\$?$")


@dataclass(frozen=True)
class Packing:
    name: str
    """As the setting `quantization` has it."""
    bits: int
    values_per_scale: int
    """Zero for one scale in each row."""
    scale_bits: int
    """With its zero point."""
    spared: tuple[str, ...] = ()
    """Names or patterns of the modules that stay whole."""
    is_stored: bool = False
    """The checkpoint is packed already, so no whole weight passes through the GPU."""

    def sizes(self, rows: int, columns: int) -> tuple[int, int]:
        """The bytes of a weight's values, and of their scales."""
        scales = rows * columns // self.values_per_scale if self.values_per_scale else rows
        return rows * columns * self.bits // 8, scales * self.scale_bits // 8

    @property
    def packs_linear_layers(self) -> bool:
        """MXFP4 is for a mixture's experts alone."""
        return self.name != "mxfp4"

    @property
    def spares_inner_layers(self) -> bool:
        return self.packs_linear_layers and not all(map(_NEVER_PACKED.search, self.spared))

    def spares(self, module: str) -> bool:
        """Releases nest a model's parts differently, so what comes before a layer's number does not count."""
        if self.name not in BITSANDBYTES and re.search("visual|vision|audio|projector", module):
            return True  # These methods calibrate on text, and as a rule leave the other towers alone.
        for name in self.spared:
            if name.startswith("re:"):
                if re.match(name[3:], module):
                    return True
            elif fnmatchcase(f".{module}.", f"*.{name[max(0, name.find('layers.')) :]}.*"):
                return True
        return False


PACKINGS = {
    packing.name: packing
    for packing in (
        Packing("nf4", 4, 64, 32),
        Packing("nf4-dq", 4, 64, 8),
        Packing("int8", 8, 0, 32),
        Packing("awq", 4, 128, 20, is_stored=True),
        Packing("gptq", 4, 128, 20, is_stored=True),
        Packing("fp8", 8, 0, 32, is_stored=True),
        Packing("mxfp4", 4, 32, 8, is_stored=True),
    )
}


def read_packing(config: Mapping[str, Any]) -> Packing | None:
    """None for a `quantization_config` that is not understood."""
    packing = None if any(map(config.get, _SELECTING_KEYS)) else _by_method(config)
    spared = tuple(str(name) for key in _SPARING_KEYS for name in config.get(key) or ())
    return packing and replace(packing, spared=spared, is_stored=True)


def _by_method(config: Mapping[str, Any]) -> Packing | None:
    method = str(config.get("quant_method", "bitsandbytes")).lower()
    if method == "bitsandbytes" and config.get("load_in_4bit"):  # FP4 takes the same room as NF4.
        return PACKINGS["nf4-dq" if config.get("bnb_4bit_use_double_quant") else "nf4"]
    if method == "bitsandbytes":
        return PACKINGS["int8"] if config.get("load_in_8bit") else None
    if method in ("awq", "gptq"):
        return _in_groups(method, config.get("bits", 4), config.get("group_size", 128))
    if method == "compressed-tensors":
        match list((config.get("config_groups") or {}).values()):
            case [{"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}}]:
                return PACKINGS["fp8"]
            case [{"targets": ["Linear"], "weights": {"type": "int", "num_bits": bits} as weights}]:
                return _in_groups("gptq", bits, weights.get("group_size"))
    return {"fp8": PACKINGS["fp8"], "fbgemm_fp8": PACKINGS["fp8"], "mxfp4": PACKINGS["mxfp4"]}.get(method)


def _in_groups(name: str, bits: object, group: object) -> Packing:
    """Each group has a 16-bit scale and a packed zero point."""
    width = read_count("quantization_config's bits", bits, 8)
    values = 0 if group in (None, -1) else read_count("quantization_config's group_size", group, 2**20)
    return Packing(name, width, values, 16 + width)
