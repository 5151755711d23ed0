"""Any model of the transformers library."""

import inspect
import json
from copy import deepcopy
from typing import Any

import torch
import transformers

from cumulus.errors import InputError
from cumulus_predictor.jobs import adapters
from cumulus_predictor.jobs.loop import DTYPES, NO_CHECKPOINTING, ModelJob, autocast
from cumulus_predictor.kinds.language.formula import chunk_count
from cumulus_predictor.kinds.language.images import add_images
from cumulus_predictor.kinds.language.losses import head_loss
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
# These leave out layers or frames at random, and the peak is the step that leaves out none.
_RANDOM_SKIPS = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment")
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
    # The library saves infinity as {"__float__": "Infinity"}.
    values = json.loads(
        json.dumps(values), object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item
    )
    for part in (values, values.get("text_config") or {}):
        part.pop("quantization_config", None)
    return transformers.CONFIG_MAPPING[family].from_dict({**values, "architectures": values.get("architectures") or []})


def build(plan: Plan, device: str) -> ModelJob:
    """Call it with `device` as the default device."""
    config = read_config(plan.model.config)
    head, auto_class = _head(plan, config)
    model = _model(plan, config, auto_class)
    reference = deepcopy(model).requires_grad_(False).eval() if plan.has_reference_model else model
    notes = adapters.prepare(model, plan)
    checkpointing = plan.workload.gradient_checkpointing and plan.training
    if checkpointing and not _can_checkpoint(model):
        notes.append(NO_CHECKPOINTING)
    elif checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": plan.reentrant})
        model.config.get_text_config().use_cache = False
    if plan.server or plan.compares_pairs:
        model.config.get_text_config().use_cache = reference.config.get_text_config().use_cache = False

    def forward() -> tuple[torch.Tensor, object]:
        result = run(model)
        if plan.runs_reference:
            with torch.no_grad():
                run(reference)
        return result

    def run(model: Any) -> tuple[torch.Tensor, object]:
        inputs = _inputs(model, plan, head, device)
        with autocast(plan, device):
            if not plan.training:
                last_only = "logits_to_keep" in inspect.signature(model.forward).parameters
                outputs = model(**inputs, **({"logits_to_keep": 1} if last_only else {}))
                return outputs[0], outputs
            if head == "none" or plan.loss == "sum":
                outputs = model(**inputs)
                return outputs[0].sum(), outputs
            if plan.loss == "chunked" and head == "causal-lm":
                return _chunked_loss(model, inputs, plan)
            if plan.loss in ("fused", "tiled") and head == "causal-lm":
                hidden = model.base_model(**inputs, use_cache=False)[0]
                return _HeadLoss.apply(hidden, model.get_output_embeddings().weight, plan), None  # type: ignore[no-untyped-call]
            outputs = model(**inputs, labels=_labels(inputs, plan, head, device))
            return outputs.loss, outputs

    if head != plan.head:
        notes.append(f"The model has no {plan.head} head, so it ran with head {head}.")
    if plan.workload.transformers_version not in (None, transformers.__version__):
        notes.append(f"It was traced with transformers {transformers.__version__}, and other releases may differ.")
    is_text_only = model.main_input_name == "input_ids" and not plan.workload.images
    if head != "none" and hasattr(config, "vision_config") and is_text_only:
        notes.append("The batch holds only text. If yours has pictures, set images and image_size.")
    if plan.workload.liger:
        notes.append(f"Of Liger's kernels only the loss is counted. For the others, run {plan.rehearsal_command}.")
    if plan.has_reference_model and plan.shards_weights:
        notes.append("The reference model is counted whole on each GPU.")
    return ModelJob(model, forward, [reference] if plan.has_reference_model else [], notes=notes)


def _can_checkpoint(model: Any) -> bool:
    return any(getattr(model, f"supports_{name}_checkpointing", False) for name in ("activation", "gradient"))


def _head(plan: Plan, config: Any) -> tuple[str, Any]:
    """The plan's head and the class that builds it. Where the head was only assumed, any that exists will do."""
    available = {
        head: auto
        for head, names in _AUTO_CLASSES.items()
        for name in reversed(names)
        if type(config) in (auto := getattr(transformers, name))._model_mapping
    }
    if plan.workload.images and type(config) in transformers.AutoModelForImageTextToText._model_mapping:
        return plan.head, transformers.AutoModelForImageTextToText  # The other class may leave the tower out.
    head = plan.head if plan.head in available or "head" not in plan.assumed else next(iter(available), plan.head)
    if head not in available:
        fix = f"Use one of: {', '.join(available)}." if available else "Trace your own code with --trace."
        raise InputError("head", head, f"does not exist for a {plan.model.architecture} model", fix)
    return head, available[head]


def _model(plan: Plan, config: Any, auto: Any) -> Any:
    dtype, text = DTYPES[plan.weights_dtype], config.get_text_config()
    uncapped = plan.attention != "eager" and getattr(text, "attn_logit_softcapping", None)
    if uncapped:
        text.attn_logit_softcapping = None  # Fused kernels cap scores without a tensor, or not at all.
    for key in vars(config).keys() & _RANDOM_SKIPS:
        setattr(config, key, type(getattr(config, key))())
    if getattr(text, "pad_token_id", 0) is None:
        text.pad_token_id = 0
    model_class = auto._model_mapping[type(config)]
    kernel = "eager" if plan.attention == "eager" else None  # The library then takes SDPA for each part that has it.
    if (plan.attention == "flash" or uncapped) and getattr(model_class, "_supports_attention_backend", False):
        kernel = UNMASKED_ATTENTION
    text.narrows_attention = plan.attention == "flash"
    model = auto.from_config(config, dtype=dtype, attn_implementation=kernel).to(dtype)
    for name, weight in model.named_parameters():
        if plan.loads_in_fp16 and adapters.stays_wide(model, name):
            weight.data = weight.data.float()
    return model


def _inputs(model: Any, plan: Plan, head: str, device: str) -> dict[str, torch.Tensor]:
    batch, length, config = plan.batch_size, plan.sequence_length, model.config
    frames = [plan.workload.frames or config.num_frames] if hasattr(config, "num_frames") else []
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    side = getattr(vision, "image_size", 0)
    image = plan.workload.image_shape or (side if isinstance(side, list | tuple) else (side, side))
    spectrogram = (config.max_length, config.num_mel_bins) if hasattr(config, "time_stride") else None
    shapes = {
        "pixel_values": (batch, *frames, getattr(vision, "num_channels", 3), *image),
        "input_features": (batch, getattr(config, "num_mel_bins", 0), 2 * getattr(config, "max_source_positions", 0)),
        "input_values": (batch, *(spectrogram or [length * _SAMPLES_PER_AUDIO_TOKEN])),
    }
    two_towers = head == "none" and hasattr(model, "get_text_features") and plan.workload.image_size
    names = ["input_ids", "pixel_values"] if two_towers else [model.main_input_name]
    inputs = {name: torch.rand(shapes[name], device=device, dtype=model.dtype) for name in names if name in shapes}
    taken = inspect.signature(model.forward).parameters
    if two_towers or not inputs or ("input_ids" in taken and head != "none"):
        inputs["input_ids"] = _tokens(batch, length, device)
        inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long, device=device)
        if isinstance(getattr(config, "eos_token_id", None), int) and head == "classification":
            inputs["input_ids"][:, -1] = config.eos_token_id  # An encoder-decoder classifies from this token.
        if plan.padded:
            inputs["attention_mask"][-1, -1] = 0
    if plan.workload.images:
        add_images(inputs, model, plan)
    if config.is_encoder_decoder and "decoder_input_ids" in taken:
        longest = getattr(config, "max_target_positions", plan.decoder_length)
        inputs["decoder_input_ids"] = _tokens(batch, min(plan.decoder_length, longest), device)
    return inputs


def _tokens(batch: int, length: int, device: str) -> torch.Tensor:
    return torch.full((batch, length), 5, device=device)  # The first few ids are padding and the like.


def _labels(inputs: dict[str, torch.Tensor], plan: Plan, head: str, device: str) -> torch.Tensor:
    if head == "classification":
        return torch.zeros(plan.batch_size, dtype=torch.long, device=device)
    return inputs.get("decoder_input_ids", inputs.get("input_ids", next(iter(inputs.values()))))


class _HeadLoss(torch.autograd.Function):
    """The allocations of a loss that applies the head itself. It computes nothing, so it is only for meta."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, plan: Plan) -> torch.Tensor:
        (vocabulary, width), trained = weight.shape, context.needs_input_grad[1]
        tokens = hidden.numel() // width
        context.loss = loss = head_loss(
            plan, tokens, width, vocabulary, weight_size=weight.element_size(), trained=trained
        )
        context.weight = weight
        context.held = [
            torch.empty_like(hidden),
            torch.empty_like(weight) if trained and loss.is_differentiated_early else None,
        ]
        _scratch = [hidden.new_empty(size, dtype=torch.uint8) for size in loss.forward_scratch]
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        for_hidden, for_weight = vars(context).pop("held")
        if context.loss.is_differentiated_early:
            return for_hidden, for_weight, None
        _scratch = [for_hidden.new_empty(size, dtype=torch.uint8) for size in context.loss.backward_scratch]
        for_weight = torch.empty_like(context.weight) if context.needs_input_grad[1] else None
        return torch.empty_like(for_hidden), for_weight, None


def _chunked_loss(model: Any, inputs: dict[str, torch.Tensor], plan: Plan) -> tuple[torch.Tensor, object]:
    hidden, head = model.base_model(**inputs, use_cache=False)[0], model.get_output_embeddings()
    count = chunk_count(plan.sequence_length)
    chunks = [head(part) for part in hidden.tensor_split(count, dim=1)]
    losses = [
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        for logits, labels in zip(chunks, inputs["input_ids"].tensor_split(count, dim=1), strict=True)
    ]
    return torch.stack(losses).mean(), chunks
