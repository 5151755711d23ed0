"""`hollow.py FOLDER DTYPE` adds weights to the config there: safetensors files that are a header and a hole."""

import json
import struct
import sys
from pathlib import Path

import torch
import transformers

_SHARD_BYTES = 4 * 2**30

folder, dtype = Path(sys.argv[1]), sys.argv[2]
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
model.tie_weights()
shards: list[dict[str, object]] = []
sizes, files = [_SHARD_BYTES], {}
for name, weight in model.named_parameters():
    if sizes[-1] + 2 * weight.numel() > _SHARD_BYTES:
        shards.append({"__metadata__": {"format": "pt"}})
        sizes.append(0)
    offsets = [sizes[-1], sizes[-1] + 2 * weight.numel()]
    shards[-1][name] = {"dtype": dtype, "shape": list(weight.shape), "data_offsets": offsets}
    sizes[-1], files[name] = offsets[1], f"part-{len(shards)}.safetensors"
for number, shard in enumerate(shards, start=1):
    header = json.dumps(shard).encode()
    header += b" " * (-len(header) % 8)
    with (folder / f"part-{number}.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(header)) + header) + sizes[number])
(folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
