"""Freezes, quantises and adapts a model as the plan says."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from cumulus_predictor.jobs.loop import DTYPES
from cumulus_predictor.kinds.packing import Packing
from cumulus_predictor.plan import Plan

_LINEAR_CLASSES = ("Linear", "Conv1D", "FalconLinear")
_HEADS = ("lm_head", "embed_out", "classifier", "score", "vocab_projector", "decoder", "proj_out")
_DROPOUT = 0.05


def prepare(model: nn.Module, plan: Plan, *, quantize: bool = True) -> list[str]:
    """Returns notes for the user."""
    model.train(plan.training).requires_grad_(plan.training and not plan.lora_rank)
    layers = {name: layer for name, layer in model.named_modules() if type(layer).__name__ in _LINEAR_CLASSES}
    heads = {name for name in layers if name.rpartition(".")[2] in _HEADS and "blocks." not in name}
    targets = [name for name in layers if plan.targets.adapts(name, name in heads)]
    notes = []
    if plan.targets.assumed and not targets:
        targets = [name for name in layers if name not in heads]
        notes.append("The model has no layers of the assumed lora_targets, so all of its linear layers got adapters.")
    notes += plan.targets.check(layers, targets)
    if quantize and (packing := plan.packing) and packing.packs_linear_layers:
        unpacked = heads | {name for name in layers if stays_wide(model, name) or packing.spares(name)}
        for name in layers.keys() - unpacked:
            model.set_submodule(name, _QuantizedLinear(layers[name], plan, packing, adapted=name in targets))
        targets = [name for name in targets if name in unpacked]
    if quantize and plan.upcasts:
        for parameter in model.parameters():
            if parameter.dtype in (torch.float16, torch.bfloat16) and not parameter.requires_grad:
                parameter.data = parameter.data.float()
    if targets:
        _add_adapters(model, plan, targets)
    return notes + _train_copies(model, plan)


def _train_copies(model: nn.Module, plan: Plan) -> list[str]:
    """PEFT trains a copy of each module to save, and keeps the frozen original beside it."""
    originals, unmatched = nn.ParameterList(), []
    for wanted in plan.modules_to_save:
        found = {name: module for name, module in model.named_modules() if name.endswith(wanted)}
        for name, module in found.items():
            originals.extend(module.parameters())
            model.set_submodule(name, deepcopy(module).requires_grad_(plan.training))
        if not found:
            unmatched.append(f"No module is named {wanted!r}, so modules_to_save adds nothing for it.")
    if originals:
        model.add_module("unsaved_originals", originals)
    return unmatched


def stored_bytes(name: str, weight: torch.Tensor, plan: Plan) -> int:
    """A mixture's experts are one stacked weight here, so they are packed only on paper."""
    packing = plan.packing if plan.packs_experts and weight.ndim == 3 and "expert" in name else None
    if packing and not packing.spares(name):
        return sum(packing.sizes(weight.shape[0] * weight.shape[1], weight.shape[2]))
    return weight.untyped_storage().nbytes()


def stays_wide(model: nn.Module, name: str) -> bool:
    """Whether transformers loads this part in fp32 where the rest is in fp16, and never quantises it."""
    return any(f".{part}." in f".{name}." for part in getattr(model, "_keep_in_fp32_modules", None) or ())


def _add_adapters(model: nn.Module, plan: Plan, targets: list[str]) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    config = LoraConfig(r=plan.lora_rank, target_modules=targets, lora_dropout=_DROPOUT * plan.lora_dropout)
    inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.to(DTYPES[plan.adapter_dtype])
            parameter.requires_grad_(plan.training)
    for parameter in trained:
        parameter.requires_grad_(True)
    model.train(plan.training)


class _UnpackedProduct(torch.autograd.Function):
    """The allocations of a bitsandbytes product. It computes nothing, so it is for the meta device only."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, features: int, int8: bool) -> torch.Tensor:
        context.shape = x.shape
        context.save_for_backward(x if int8 else None)
        rows, width = x.numel() // x.shape[-1], x.shape[-1]
        size = rows * (width + 4 * features) if int8 else features * width * x.element_size()
        _scratch = x.new_empty(size, dtype=torch.uint8)
        return x.new_empty(*x.shape[:-1], features)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        _unpacked = gradient.new_empty(gradient.shape[-1], context.shape[-1])
        return gradient.new_empty(context.shape), None, None


class _QuantizedLinear(nn.Module):
    """Stands in for bitsandbytes' layer, and for PEFT's adapter around it."""

    def __init__(self, layer: Any, plan: Plan, packing: Packing, adapted: bool) -> None:
        super().__init__()
        self.features, width = layer.weight.shape[:: -1 if type(layer).__name__ == "Conv1D" else 1]
        self.compute_dtype, self.int8 = layer.weight.dtype, plan.quantization == "int8"
        values, scales = packing.sizes(self.features, width)
        self.weight = nn.Buffer(torch.empty(values, dtype=torch.int8))
        self.scales = nn.Buffer(torch.empty(scales, dtype=torch.uint8))
        self.bias = layer.bias
        self.adapter_dtype = DTYPES[plan.adapter_dtype]
        self.adapter = None
        if adapted:
            self.adapter = nn.Sequential(
                nn.Dropout(_DROPOUT * plan.lora_dropout),
                nn.Linear(width, plan.lora_rank, bias=False, dtype=self.adapter_dtype),
                nn.Linear(plan.lora_rank, self.features, bias=False, dtype=self.adapter_dtype),
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product: Any = _UnpackedProduct.apply
        result: torch.Tensor = product(x if self.int8 else x.to(self.compute_dtype), self.features, self.int8).to(
            x.dtype
        )
        if self.adapter is None:
            return result
        result = result.clone()
        if torch.is_autocast_enabled(x.device.type):
            return torch.add(result, self.adapter(x) * 2.0)
        x = x.to(self.adapter_dtype)
        return torch.add(result, (self.adapter(x) * 2.0).to(result.dtype))
