"""Supervised fine-tuning of SmolLM2 with TRL. Nothing here knows of Cumulus."""

import datasets
import torch
import trl

sums = [{"prompt": f"What is {a} + {b}?", "completion": f" {a + b}"} for a in range(10, 18) for b in range(10, 14)]
config = trl.SFTConfig(
    "tuned", per_device_train_batch_size=4, num_train_epochs=1, logging_steps=1, bf16=torch.cuda.is_available()
)
trainer = trl.SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", config, train_dataset=datasets.Dataset.from_list(sums))
trainer.train()
