"""Fine-tunes a pretrained BERT to tell good reviews from bad ones. Replace the made-up table with your own."""

import csv
import os
from pathlib import Path

import torch
from transformers import AutoTokenizer, BertForSequenceClassification

from cumulus import CumulusJob

BASE = os.environ.get("BASE_MODEL", "google-bert/bert-base-uncased")

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
reviews = list(csv.DictReader(Path("reviews.csv").read_text().splitlines()))
tokenizer = AutoTokenizer.from_pretrained(BASE)
model = BertForSequenceClassification.from_pretrained(BASE, num_labels=2).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=float(os.environ.get("LEARNING_RATE", "5e-5")))


def run_model(rows):
    tokens = tokenizer([row["text"] for row in rows], padding=True, truncation=True, max_length=32, return_tensors="pt")
    labels = torch.tensor([int(row["liked"]) for row in rows], device=device)
    output = model(**tokens.to(device), labels=labels)
    return output.loss, (output.logits.argmax(dim=1) == labels).sum().item()


with CumulusJob() as job:
    if job.is_resumed:
        model.load_state_dict(job.checkpoint["weights"])
        optimizer.load_state_dict(job.checkpoint["moments"])
    for epoch in range(job.start_epoch, 4):
        torch.manual_seed(epoch)  # The order and the dropout are then the same with and without an eviction.
        for batch in torch.randperm(len(reviews)).split(4):
            loss, _ = run_model([reviews[index] for index in batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        job.state = {"epoch": epoch, "weights": model.state_dict(), "moments": optimizer.state_dict()}
        print(f"epoch {epoch}: loss {loss.item():.6f}")

    model.eval()
    with torch.no_grad():
        print(f"{run_model(reviews)[1]} of {len(reviews)} training reviews right")
    model.save_pretrained("classifier")
    tokenizer.save_pretrained("classifier")
