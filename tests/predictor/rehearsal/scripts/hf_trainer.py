"""hf_trainer.py lora|qlora|experts|full [TrainingArguments' flags]"""

import sys

import peft
import tiny
import torch
import transformers

kind = sys.argv.pop(1)
(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
if kind == "experts":
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**tiny.SIZES, num_local_experts=8))
elif kind == "qlora":
    tiny.llama().save_pretrained("base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=four_bits)
    model = peft.prepare_model_for_kbit_training(model)
else:
    model = tiny.llama()
if "lora" in kind:
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (4000, 256))]
transformers.Trainer(model, arguments, train_dataset=data).train()
