"""`trainer.py MODEL SETTINGS`: the transformers Trainer, alone or under FSDP. SDPA stands for flash attention."""

import json
import sys
from typing import Any

import peft
import torch
import transformers

settings = json.loads(sys.argv[2])
dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[settings["weights_dtype"]]
is_sharded = settings["sharding"] == "fsdp"
sharding: dict[str, Any] = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"backward_prefetch": "backward_pre"}}
sharding["fsdp_config"] |= {"use_orig_params": "false", "cpu_ram_efficient_loading": "true"}
arguments = transformers.TrainingArguments(
    "output",
    per_device_train_batch_size=int(settings["batch_size"]),
    max_steps=100,
    gradient_checkpointing=True,
    bf16=settings["autocast_dtype"] == "bf16",
    fp16=settings["autocast_dtype"] == "fp16",
    report_to=[],
    **(sharding if is_sharded else {}),
)
options: dict[str, Any] = {"torch_dtype": dtype, "attn_implementation": "sdpa"}
if settings["quantization"] == "nf4-dq":
    options["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if is_sharded else torch.uint8,
    )
model: Any = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
model.config.use_cache = False
if settings["kbit_upcast"] == "true" and not is_sharded:  # FSDP needs one type in each of its units.
    model = peft.prepare_model_for_kbit_training(model)
if settings["lora_rank"]:
    model.enable_input_require_grads()
    targets = settings["lora_targets"].split()
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=int(settings["lora_rank"]), target_modules=targets, task_type="CAUSAL_LM")
    )
if settings["kbit_upcast"] == "true" and arguments.bf16 and not is_sharded:  # TRL, which wrapped the Trainer, does so.
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens", "lm_head", "lora_A", "lora_B")):
            module.to(dtype)
samples = torch.randint(model.config.vocab_size, (1000, int(settings["sequence_length"])))
data = [{"input_ids": tokens, "labels": tokens} for tokens in samples]
transformers.Trainer(model, arguments, train_dataset=data).train()
