"""trl_trainer.py sft|dpo"""

import sys

import datasets
import tiny
import trl

tiny.llama().save_pretrained("base")
common = {"output_dir": "out", "per_device_train_batch_size": 8}
if sys.argv[1] == "sft":
    rows = [{"text": tiny.text(100 + 7 * number % 150)} for number in range(400)]
    kind, config = trl.SFTTrainer, trl.SFTConfig(**common)
else:
    rows = [{"prompt": tiny.text(56), "chosen": tiny.text(199), "rejected": tiny.text(150)}] * 400
    kind, config = trl.DPOTrainer, trl.DPOConfig(**common)
kind("base", args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tiny.tokenizer()).train()
