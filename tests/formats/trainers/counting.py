"""Trains for six steps, with a transformers Trainer or in a loop. The samples are of this script, so never edit it."""

import os
import signal
import sys

import torch


class Model(torch.nn.Linear):
    def forward(self, number):
        print("sample", int(number), flush=True)
        if int(number) == int(os.environ.get("STOP_AT", -1)):
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": super().forward(number).square().mean()}


torch.manual_seed(0)
model, rows = Model(1, 1), [{"number": torch.tensor([float(number)])} for number in range(6)]
if sys.argv[1] == "trainer":
    from transformers import Trainer, TrainingArguments

    from cumulus import CumulusTrainerCallback

    options = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments("unused", use_cpu=True, **options)
    Trainer(model, arguments, train_dataset=rows, callbacks=[CumulusTrainerCallback()]).train()
else:
    from cumulus import CumulusJob

    optimizer, loader = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, shuffle=True)
    for _, batches in CumulusJob().epochs(1, loader, model, optimizer):
        for batch in batches:
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
