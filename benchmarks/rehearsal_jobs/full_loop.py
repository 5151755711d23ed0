"""`full_loop.py MODEL SETTINGS`: all weights of BERT or T5 from their config, in a loop that keeps its gradients."""

import json
import sys
from typing import Any

import torch
import transformers

settings = json.loads(sys.argv[2])
kind: Any = transformers.AutoModelForMaskedLM if settings["head"] == "masked-lm" else transformers.AutoModelForSeq2SeqLM
config = transformers.AutoConfig.from_pretrained(sys.argv[1], decoder_start_token_id=0)
model = kind.from_config(config, attn_implementation=settings["attention"]).cuda()
optimizer = torch.optim.Adam(model.parameters())
is_mixed = settings["autocast_dtype"] == "fp16"
scaler = torch.GradScaler(enabled=is_mixed)
tokens = torch.randint(config.vocab_size, (int(settings["batch_size"]), int(settings["sequence_length"])))


def step(batch: torch.Tensor) -> None:
    with torch.autocast("cuda", enabled=is_mixed):
        outputs = model(input_ids=batch, labels=batch)
    scaler.scale(outputs.loss).backward()
    scaler.step(optimizer)
    scaler.update()


for _ in range(100):
    step(tokens.cuda())
