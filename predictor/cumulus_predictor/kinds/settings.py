"""The settings that mean something for every kind of model."""

from dataclasses import dataclass, field
from typing import Any

from cumulus_predictor.kinds import readers
from cumulus_predictor.kinds.declaration import EITHER_HINTS, Setting, choice, count, setting, switch

USUAL_LORA_RANK = 16
_CONFIG = Setting(
    "A transformers or diffusers config, or a pipeline's by component.", readers.read_config, "", hints=()
)


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    model: str | None = setting("A catalogue name, a hub id or a folder.", readers.read_text, "[MODEL]", hints=())
    config: dict[str, Any] | None = field(default=None, hash=False, repr=False, metadata={"setting": _CONFIG})
    parameters: int | None = setting(
        "The size of a transformer that has no MODEL.", readers.read_parameters, "N", hints=()
    )
    mode: str = choice(
        "training inference serving",
        "Serving splits the weights over the GPUs, and caches a batch of requests, as vLLM does.",
        default="training",
        hints=(),
        features={"training": lambda mode: mode == "training"},
    )
    gpu: str | None = setting("Judge the job against a GPU, or a size: 24Gi.", readers.read_text, "NAME")
    gpu_count: int = count("GPUs that share the job.", 2**20, default=1, hints=())
    sharding: str | None = choice(
        "none ddp fsdp fsdp2 zero1 zero2 zero3",
        features={
            "sharded": lambda sharding: sharding not in (None, "none", "ddp"),
            "data_parallel": lambda sharding: sharding == "ddp",
        },
    )
    offload: str = choice(
        "none optimizer parameters",
        "What sharding keeps on the CPU. The parameters take the optimizer along.",
        default="none",
    )
    zero_bucket_size: int | None = count(
        "DeepSpeed's reduce_bucket_size. Its `auto` is the hidden size squared.", 2**40
    )
    batch_size: int | None = count("Samples per GPU, or requests served at once.", 2**24, short_flags=("-b",))
    sequence_length: int | None = count("Tokens per sample.", 2**25, short_flags=("--seq-len", "-s"))
    image_size: int | str | None = setting("One side, or HxW.", readers.read_image_size, "PIXELS")
    weights_dtype: str | None = choice("fp64 fp32 bf16 fp16", "A quantised model loads and computes in it.")
    autocast_dtype: str | None = choice(
        "none bf16 fp16", features={"autocast": lambda dtype: dtype not in (None, "none")}
    )
    optimizer: str | None = choice(
        "adam adamw adamw-8bit paged-adamw paged-adamw-8bit adafactor lion sgd sgd-momentum none"
    )
    optimizer_implementation: str | None = choice("foreach fused single")
    gradient_accumulation: int = count(
        "Batches per optimizer step.", 2**24, default=1, features={"accumulation": lambda batches: batches > 1}
    )
    gradient_checkpointing: bool = switch("Activations are recomputed.", features={"checkpointing": bool})
    attention: str | None = choice("eager sdpa flash", features={"eager": lambda attention: attention == "eager"})
    lora_rank: int | None = setting(
        "Train LoRA adapters of this rank.", readers.read_rank, "N", hints=EITHER_HINTS, features={"lora": bool}
    )
    lora_targets: tuple[str, ...] | None = setting(
        "Such as q_proj,v_proj or all-linear.", readers.read_names, "NAMES", hints=EITHER_HINTS
    )
    lora_dropout: bool | None = setting("The adapters' dropout, such as 0.05.", readers.read_dropout, "RATE")
    modules_to_save: tuple[str, ...] | None = setting(
        "Modules trained whole beside LoRA, such as embed_tokens,lm_head.", readers.read_names, "NAMES"
    )
    adapter_dtype: str | None = choice("fp32 bf16 fp16")
    quantization: str = choice(
        "none nf4 nf4-dq int8 awq gptq fp8 mxfp4",
        default="none",
        hints=EITHER_HINTS,
        features={"quantized": lambda bits: bits != "none"},
    )
    kbit_upcast: bool | None = switch("PEFT casts the unquantised weights to fp32.", default=None)
    trainer: str | None = choice("plain transformers lightning", "Whose training loop runs it.")
    keeps_outputs: bool = switch("A step's logits live on into the next.")
    drops_outputs: bool | None = switch("Only the loss outlives the forward pass.", default=None)
    keeps_gradients: bool = switch("Gradients are zeroed, not freed.")
    late_zero_grad: bool = switch("Gradients go after the next forward pass, as in Lightning.")
    ema: bool = switch("An average of the trained weights is kept on the GPU.")
    torch_compile: bool = switch("The model is compiled, which only a rehearsal can size.")
    expandable_segments: bool = switch("That allocator setting is on.")
    torch_version: str | None = setting("If it is not a current one.", readers.read_text, "VERSION")
    transformers_version: str | None = setting("If it is not a current one.", readers.read_text, "VERSION")
