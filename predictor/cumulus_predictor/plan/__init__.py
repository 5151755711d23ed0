"""A workload with every gap filled, and what follows from its library versions and its GPU."""

from dataclasses import replace

from cumulus_predictor.catalogue.gpus import GpuModel, find_gpu
from cumulus_predictor.catalogue.models import load_model
from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.packing import BITSANDBYTES
from cumulus_predictor.kinds.readers import DTYPE_BYTES
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan.checks import check
from cumulus_predictor.plan.defaults import usual_values
from cumulus_predictor.plan.habits import habits_of, likely_trainer
from cumulus_predictor.plan.notes import caveats, rehearsal_command
from cumulus_predictor.plan.quantization import packing_of
from cumulus_predictor.plan.serving import STEP_TOKENS, server_of
from cumulus_predictor.plan.targets import Targets
from cumulus_predictor.plan.versions import read_versions

_UNNAMED_GPU = GpuModel("unnamed", 0, (8, 0))


class Plan:
    """What the formula and the trace work from. `assumed` holds the values that the workload left open."""

    def __init__(self, given: Workload, model: Model | None = None) -> None:
        self.model = model or load_model(given)
        self.gpu = (find_gpu(given.gpu) if given.gpu else None) or _UNNAMED_GPU
        self.torch, self.transformers = read_versions(given)
        named_gpu = None if self.gpu is _UNNAMED_GPU else self.gpu
        self.packing, self._packing_notes = packing_of(given, self.model, named_gpu)
        self.quantization = self.packing.name if self.packing else "none"
        is_from_config = self.packing and given.quantization == "none"
        if given.quantization != self.quantization:
            given = replace(given, quantization=self.quantization)
        self.habits = habits_of(given, self.model)
        usual = usual_values(given, self.model, self.habits, self.torch)
        self.assumed = {name: value for name, value in usual.items() if getattr(given, name) is None}
        if is_from_config:
            self.assumed["quantization"] = self.quantization
        self.workload = workload = replace(given, **self.assumed)
        check(workload, self.model)

        self.training = workload.mode == "training"
        self.head = workload.head or "none"
        self.loss = "fused" if workload.liger and workload.loss == "standard" else workload.loss
        self.attention = workload.attention
        self.compares_pairs = self.training and workload.objective == "dpo"
        self.runs_reference = self.compares_pairs and workload.reference_model != "cached"
        self.has_reference_model = self.runs_reference and not workload.lora_rank
        """With LoRA the reference is the model itself, with its adapters switched off."""
        self.batch_size = (workload.batch_size or 1) * (2 if self.compares_pairs else 1)
        self.sequence_length = workload.sequence_length or 1
        self.server = server_of(workload, self.model) if workload.mode == "serving" else None
        if self.server:  # The batch is one step's tokens. The requests are in the server's cache.
            self.attention, self.sequence_length = "flash", min(self.sequence_length, STEP_TOKENS)
            self.batch_size = -(-STEP_TOKENS // self.sequence_length)
        self.is_scalable = not self.server and self.loss not in ("fused", "tiled")
        """Whether each tensor's size is a power of the batch size, so that one run of the formula serves them all."""
        self.decoder_length = workload.decoder_length or self.sequence_length
        self.image_shape = workload.image_shape or (0, 0)
        self.batched = self.batch_size > 1
        self.padded = workload.variable_length and self.batched
        self.drops_outputs = self.habits.drops_outputs
        self.keeps_outputs = workload.keeps_outputs
        self.frees_gradients = (
            None if workload.keeps_gradients else "backward" if self.habits.late_zero_grad else "forward"
        )
        """The phase before which the last step's gradients go."""
        self.sharded = workload.sharding not in (None, "none", "ddp")
        self.shards_weights = workload.sharding in ("fsdp", "fsdp2", "zero3")
        self.upcasts = bool(workload.kbit_upcast) and not self.shards_weights
        """Sharding flattens a block into one tensor of one type, so trainers skip the k-bit preparation there."""
        self.packs_experts = bool(self.packing) and (
            self.quantization not in BITSANDBYTES or self.transformers < (5, 0)
        )
        self.lora_rank = workload.lora_rank or 0
        self.lora_dropout = bool(workload.lora_dropout)
        self.modules_to_save = (workload.modules_to_save or ()) if self.lora_rank else ()
        targets = workload.lora_targets if self.lora_rank else None
        self.targets = Targets(targets or (), assumed="lora_targets" in self.assumed)

        weights, autocast = workload.weights_dtype or "fp32", workload.autocast_dtype or "none"
        self.compute_dtype = weights if autocast == "none" else autocast
        self.computes_in_fp16 = self.compute_dtype == "fp16"
        self.narrowed = weights == "fp32" and autocast != "none" and self.sharded
        """In mixed precision, FSDP and ZeRO run the model in 16 bits, and keep only their shards in fp32."""
        self.weights_dtype = autocast if self.narrowed else weights
        self.loads_in_fp16 = weights == "fp16"
        self.weight_size = DTYPE_BYTES[self.weights_dtype]
        self.autocast_size = DTYPE_BYTES.get(autocast, 0)
        is_upcast = self.habits.upcasts_shards and self.transformers >= (4, 41)  # From Accelerate 0.30.
        self.is_fsdp = workload.sharding in ("fsdp", "fsdp2")
        self.has_fp32_shards = self.is_fsdp and autocast != "none" and (self.narrowed or is_upcast)
        """Of the trained weights, whatever type they were loaded in."""
        casts_adapters = self.has_fp32_shards or (self.sharded and not self.is_fsdp and autocast != "none")
        self.adapter_dtype = autocast if casts_adapters else workload.adapter_dtype or "fp32"
        self.adapter_size = DTYPE_BYTES[self.adapter_dtype]

        self.workspace_bytes = self.gpu.workspace_bytes
        self.groups_keys = self.transformers >= (4, 54) and self.gpu.capability >= (8, 0)
        """Whether SDPA gets grouped keys as they are. Older cards have no kernel for that, so they must be repeated."""
        self.may_use_flash = self.attention == "sdpa" and self.gpu.capability >= (8, 0)
        """Whether SDPA takes its flash kernel for 16 bits without a mask. That lays the output out like the query."""
        self.caches_casts = self.habits.caches_casts or self.torch < (2, 10)
        """Beside an older torch, Lightning may be too old to turn that cache off."""
        self.cache_copies = self.transformers >= (4, 56)
        self.reentrant = self.transformers < (5, 0) and self.model.follows_transformers
        self.quantized_saves_input = self.torch < (2, 3)
        """The bitsandbytes of that time did, though no gradient needs it."""
        self.pins_block_inputs = self.reentrant and workload.sharding == "fsdp" and bool(self.lora_rank)
        """FSDP's hooks on a frozen block hold its recomputed input, and that one's gradient, until backward ends."""

    @property
    def notes(self) -> list[str]:
        workload, model, notes = self.workload, self.model, []
        if workload.gpu and self.gpu is _UNNAMED_GPU:
            notes.append(f"GPU {workload.gpu!r} is not in the catalogue, so an A100's overheads are assumed.")
        if model.sketched:
            sizes = ", ".join(f"{key}={value}" for key, value in model.config.items())
            notes.append(f"The hints were filled out to: {sizes}.")
        experts = model.config_value("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        if self.quantization == "mxfp4" and not experts:
            notes.append("MXFP4 packs only a mixture's experts, and this model has none.")
        if experts and self.packing and not self.packs_experts:
            notes.append(
                "Transformers 5 does not quantise a mixture's experts. Set transformers_version if yours is 4."
            )
        depends = workload.gradient_accumulation > 1 or (self.autocast_size and not self.narrowed)
        if depends and self.is_fsdp and self.training and not (self.lora_rank or workload.trainer):
            notes.append(
                f"Under FSDP the trainer matters, and it is taken to be {likely_trainer(workload, model)}. Unlike a "
                "plain loop, transformers and Lightning keep whole gradients while they accumulate, and transformers "
                "casts the shards up to fp32."
            )
        if workload.weights_dtype == "fp32" and self.autocast_size and not model.is_factory:
            notes.append("The weights are counted in fp32. If the job loads them in 16 bits, set weights_dtype.")
        return notes + self._packing_notes + caveats(workload, model) + model.notes(workload)

    @property
    def rehearsal_command(self) -> str:
        return rehearsal_command(self.workload)

    @property
    def micro_batches(self) -> tuple[int, ...]:
        """For each step to follow. From the second micro-batch on, gradients are there during the forward pass."""
        if not self.training:
            return (1,)
        return (1, 2) if self.workload.gradient_accumulation > 1 else (1, 1)

    def mask_size(self, itemsize: int) -> int:
        """Bytes per element of the mask for SDPA, which newer releases build as booleans."""
        return 1 if self.transformers >= (4, 53) else itemsize
