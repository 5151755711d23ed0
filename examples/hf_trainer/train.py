"""A Hugging Face `Trainer` script that resumes after eviction, without importing Cumulus.

It saves into the artifacts folder, which every attempt of a job gets back, and starts from the newest checkpoint there.
"""

import json
import os
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def newest_whole_checkpoint(folder):
    """An eviction can cut a save short. `Trainer` writes its state last, so a checkpoint that has it is whole."""
    checkpoints = {}
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            checkpoints[json.loads(state.read_text())["global_step"]] = str(state.parent)
        except ValueError:
            continue
    return checkpoints[max(checkpoints)] if checkpoints else None


set_seed(0)
counting = [torch.arange(start, start + 12) % 50 for start in range(64)]
config = GPT2Config(vocab_size=50, n_positions=12, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
output = Path(os.environ.get("CUMULUS_ARTIFACTS", "outputs"))
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
    args=TrainingArguments(
        output_dir=output,
        max_steps=20,
        save_steps=5,
        save_total_limit=2,
        logging_steps=5,
        learning_rate=0.01,
        disable_tqdm=True,
        report_to="none",
    ),
)

checkpoint = newest_whole_checkpoint(output)
print("starting from", Path(checkpoint).name if checkpoint else "scratch")
trainer.train(resume_from_checkpoint=checkpoint)
trainer.save_model(output / "final")
print("finished at step", trainer.state.global_step)
