"""Any model of the transformers library."""

from typing import Any

import torch
import transformers

from cumulus.errors import InputError
from cumulus_predictor.formula.transformer import chunk_count
from cumulus_predictor.jobs import adapters
from cumulus_predictor.jobs.loop import DTYPES, Job, autocast
from cumulus_predictor.plan import Plan

_AUTO_CLASSES = {
    "causal-lm": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "masked-lm": ("AutoModelForMaskedLM",),
    "seq2seq": ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText"),
    "classification": (
        *("AutoModelForSequenceClassification", "AutoModelForImageClassification", "AutoModelForAudioClassification"),
    ),
    "none": ("AutoModel",),
}
_SAMPLES_PER_AUDIO_TOKEN = 320
UNMASKED_ATTENTION = "cumulus-unmasked"


def _attend_unmasked(module: Any, query: Any, key: Any, value: Any, _mask: Any, **_: Any) -> tuple[torch.Tensor, None]:
    """What the flash-attn package allocates: PyTorch's kernel, in 16 bits, with no mask for padding or windows."""
    if query.dtype == torch.float32 and getattr(module.config, "narrows_attention", True):
        query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(UNMASKED_ATTENTION, _attend_unmasked)


def read_config(values: dict[str, Any]) -> Any:
    family = values["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        problem = f"is not known to transformers {transformers.__version__}"
        raise InputError("model_type", family, problem, "Upgrade transformers, or trace your own code with --trace.")
    return transformers.CONFIG_MAPPING[family].from_dict(
        {k: v for k, v in values.items() if k != "quantization_config"}
    )


def build(plan: Plan, device: str) -> Job:
    """Call it with `device` as the default device."""
    model = _model(plan)
    adapters.prepare(model, plan)
    if plan.workload.gradient_checkpointing and plan.training:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": plan.reentrant})
        model.config.get_text_config().use_cache = False

    def forward() -> tuple[torch.Tensor, object]:
        inputs = _inputs(model, plan, device)
        with autocast(plan, device):
            if not plan.training:
                outputs = model(**inputs, **({"logits_to_keep": 1} if plan.head == "causal-lm" else {}))
                return outputs[0], outputs
            if plan.head == "none" or plan.loss == "sum":
                outputs = model(**inputs)
                return outputs[0].sum(), outputs
            if plan.loss == "chunked" and plan.head == "causal-lm":
                return _chunked_loss(model, inputs, plan)
            outputs = model(**inputs, labels=_labels(inputs, plan, device))
            return outputs.loss, outputs

    return Job(model, forward)


def _model(plan: Plan) -> Any:
    config, dtype = read_config(plan.model.config), DTYPES[plan.workload.weights_dtype or "fp32"]
    text = config.get_text_config()
    uncapped = plan.attention != "eager" and getattr(text, "attn_logit_softcapping", None)
    if uncapped:
        text.attn_logit_softcapping = None  # Fused kernels cap scores without a tensor, or not at all.
    if plan.head == "classification" and getattr(text, "pad_token_id", 0) is None:
        text.pad_token_id = 0
    auto_classes = [getattr(transformers, name) for name in _AUTO_CLASSES[plan.head]]
    auto = next((auto for auto in auto_classes if type(config) in auto._model_mapping), None)
    if auto is None:
        problem = f"does not exist for a {plan.model.architecture} model"
        raise InputError("head", plan.head, problem, f"Use another of: {', '.join(_AUTO_CLASSES)}.")
    model_class = auto._model_mapping[type(config)]
    kernel = "sdpa" if plan.attention != "eager" and getattr(model_class, "_supports_sdpa", True) else "eager"
    if (plan.attention == "flash" or uncapped) and getattr(model_class, "_supports_attention_backend", False):
        kernel = UNMASKED_ATTENTION
    text.narrows_attention = plan.attention == "flash"
    return auto.from_config(config, dtype=dtype, attn_implementation=kernel).to(dtype)


def _inputs(model: Any, plan: Plan, device: str) -> dict[str, torch.Tensor]:
    batch, length, config = plan.batch_size, plan.sequence_length, model.config
    shape = {
        "pixel_values": (batch, getattr(config, "num_channels", 3), *plan.image_shape),
        "input_features": (batch, getattr(config, "num_mel_bins", 0), 2 * getattr(config, "max_source_positions", 0)),
        "input_values": (batch, length * _SAMPLES_PER_AUDIO_TOKEN),
    }.get(model.main_input_name)
    if shape:
        inputs = {model.main_input_name: torch.rand(shape, device=device, dtype=model.dtype)}
    else:
        inputs = {"input_ids": _tokens(batch, length, device)}
        inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long, device=device)
        if plan.padded:
            inputs["attention_mask"][-1, -1] = 0
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens(batch, plan.decoder_length, device)
    return inputs


def _tokens(batch: int, length: int, device: str) -> torch.Tensor:
    return torch.full((batch, length), 5, device=device)  # The first few ids are padding and the like.


def _labels(inputs: dict[str, torch.Tensor], plan: Plan, device: str) -> torch.Tensor:
    if plan.head == "classification":
        return torch.zeros(plan.batch_size, dtype=torch.long, device=device)
    return inputs.get("decoder_input_ids", inputs.get("input_ids", next(iter(inputs.values()))))


def _chunked_loss(model: Any, inputs: dict[str, torch.Tensor], plan: Plan) -> tuple[torch.Tensor, object]:
    hidden, head = model.base_model(**inputs, use_cache=False)[0], model.get_output_embeddings()
    count = chunk_count(plan.sequence_length)
    chunks = [head(part) for part in hidden.tensor_split(count, dim=1)]
    losses = [
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        for logits, labels in zip(chunks, inputs["input_ids"].tensor_split(count, dim=1), strict=True)
    ]
    return torch.stack(losses).mean(), chunks
