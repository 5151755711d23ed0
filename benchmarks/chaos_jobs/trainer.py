"""A transformers Trainer that knows nothing of Cumulus, which attaches to it. The result is a digest of the weights."""

import hashlib
import sys
import time
from pathlib import Path

import torch
import transformers
import witness  # type: ignore[import-not-found]  # noqa: F401


class Slow(transformers.TrainerCallback):
    def on_step_begin(self, *_: object, **__: object) -> None:
        time.sleep(0.1)


if __name__ == "__main__":
    transformers.set_seed(seed := int(sys.argv[1]))
    torch.set_num_threads(1)
    shape = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(shape)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (128, 8))]
    options = transformers.TrainingArguments(
        "out", num_train_epochs=4, save_steps=5, save_total_limit=2, seed=seed, use_cpu=True, disable_tqdm=True
    )
    transformers.Trainer(model, options, train_dataset=rows, callbacks=[Slow()]).train()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    Path("result.txt").write_text(hashlib.sha256(weights.tobytes()).hexdigest())
