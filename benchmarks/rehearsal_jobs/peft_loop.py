"""`peft_loop.py MODEL SETTINGS`: LoRA or QLoRA in a loop of one's own."""

import json
import sys
from typing import Any

import peft
import torch
import transformers

settings = json.loads(sys.argv[2])
dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[settings["weights_dtype"]]
options: dict[str, Any] = {"dtype": dtype, "device_map": {"": 0}, "attn_implementation": settings["attention"]}
if settings["quantization"] == "nf4":
    options["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
model: Any = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
model.config.use_cache = False
if settings["kbit_upcast"] == "true":
    model = peft.prepare_model_for_kbit_training(model)
model.gradient_checkpointing_enable()
model.enable_input_require_grads()
adapters = peft.LoraConfig(r=int(settings["lora_rank"]), target_modules=settings["lora_targets"].split())
model = peft.get_peft_model(model, adapters).train()
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
shape = int(settings["batch_size"]), int(settings["sequence_length"])
tokens = torch.randint(model.config.vocab_size, shape, device="cuda")


def step() -> None:
    outputs = model(input_ids=tokens, labels=tokens)
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in range(100):
    step()
