"""Teaches distilgpt2 a few made-up facts with LoRA adapters, under Lightning."""

import os
from pathlib import Path

import lightning
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_cumulus import CumulusCallback

BASE = "distilbert/distilgpt2"


class Tuner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        adapters = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters).train()

    def training_step(self, batch, index):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = self.model(**batch, labels=labels).loss
        self.log("loss", loss)
        print(f"step {self.global_step}: loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=1e-3)


def tokenize(lines):
    return dict(tokenizer(lines, padding=True, truncation=True, max_length=16, return_tensors="pt"))


lightning.seed_everything(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
tokenizer.pad_token = tokenizer.eos_token
facts = DataLoader(Path("facts.txt").read_text().splitlines(), batch_size=2, shuffle=True, collate_fn=tokenize)

tuner = Tuner()
trainer = lightning.Trainer(
    max_epochs=int(os.environ.get("EPOCHS", "3")),
    callbacks=[CumulusCallback(skip_frozen=True)],  # Checkpoints then hold the adapters, and not the base model.
    enable_checkpointing=False,
    enable_progress_bar=False,
    log_every_n_steps=1,
)
trainer.fit(tuner, facts)
if trainer.is_global_zero:
    tuner.model.save_pretrained("adapters")
