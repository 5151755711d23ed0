"""A Hugging Face `Trainer` script that knows nothing of Cumulus, and saves no checkpoint."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
counting = [torch.arange(start, start + 12) % 50 for start in range(64)]
config = GPT2Config(vocab_size=50, n_positions=12, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
    args=TrainingArguments(
        output_dir="outputs", max_steps=20, save_strategy="no", logging_steps=2, learning_rate=0.01, disable_tqdm=True
    ),
)
trainer.train()
trainer.save_model("final")
