"""`vit.py SETTINGS`: torchvision's ViT-L/16 on ten classes, under Fabric."""

import json
import sys
from typing import Any

import lightning
import torch
import torchvision
from lightning.fabric.strategies.fsdp import FSDPStrategy

settings = json.loads(sys.argv[1])
precision: Any = "16-mixed" if settings["autocast_dtype"] == "fp16" else "32-true"
precision = "bf16-true" if settings["weights_dtype"] == "bf16" else precision
blocks = {torchvision.models.vision_transformer.EncoderBlock}
sharding = FSDPStrategy(
    auto_wrap_policy=blocks,
    activation_checkpointing_policy=blocks,
    cpu_offload=settings["offload"] == "parameters",
    limit_all_gathers=False,  # The default before the release of torch 2.1.
)
fabric = lightning.Fabric(strategy=sharding if settings["sharding"] == "fsdp" else "auto", precision=precision)
fabric.launch()
model = fabric.setup_module(torchvision.models.vit_l_16(num_classes=10))
kind = torch.optim.SGD if settings["optimizer"] == "sgd" else torch.optim.Adam
optimizer: Any = fabric.setup_optimizers(kind(model.parameters(), lr=5e-5))
size, accumulation = int(settings["batch_size"]), int(settings["gradient_accumulation"])
for number in range(1, 1000):
    images, labels = fabric.to_device((torch.zeros(size, 3, 224, 224), torch.randint(10, (size,))))
    logits = model(images)
    fabric.backward(torch.nn.functional.cross_entropy(logits, labels) / accumulation)
    if number % accumulation == 0:
        optimizer.step()
        optimizer.zero_grad()
