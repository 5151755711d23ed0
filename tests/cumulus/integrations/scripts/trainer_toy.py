"""A transformers script whose data, dropout and evaluation all draw random numbers. Its argument is JSON."""

import json
import os
import random
import signal
import sys

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
from witness import checksum, see

config = json.loads(sys.argv[1])


def sample(index):
    tokens = torch.cat([torch.tensor([index, random.randrange(40)]), torch.randint(40, (4,))])
    return {"input_ids": tokens, "labels": tokens}


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(10))


class Witness(TrainerCallback):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        see(f"step {state.global_step}", self.steps)

    def on_prediction_step(self, args, state, control, **_):
        if f"evaluating {state.global_step}" == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)

    def on_epoch_end(self, args, state, control, **_):
        see(f"epoch end {state.global_step}")

    def on_log(self, args, state, control, logs, **_):
        if shown := {name: logs[name] for name in ("loss", "eval_loss", "learning_rate", "train_loss") if name in logs}:
            see("end" if "train_loss" in logs else f"log {state.global_step}", shown)


def collate(rows):
    return transformers.default_data_collator(rows)


def die_in_save(step):
    save = Trainer._save_optimizer_and_scheduler

    def dying(self, folder):
        if self.state.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)
        save(self, folder)

    Trainer._save_optimizer_and_scheduler = dying


def train(seed, **changes):
    transformers.set_seed(seed)
    shape = {"vocab_size": 40, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    # The stand-in GPU cannot compute CUDA's fused attention.
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0, attn_implementation="eager"))
    if config.get("peft"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
    arguments = {
        "output_dir": os.environ["TRACE"] + "-output",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    callbacks = [Witness()]
    if "patience" in config:
        callbacks.append(transformers.EarlyStoppingCallback(config["patience"], early_stopping_threshold=1))
    if "STOCK" not in os.environ:
        from cumulus import CumulusTrainerCallback

        callbacks.append(CumulusTrainerCallback(**config.get("cumulus", {})))
    trainer = Trainer(
        model=model,
        args=TrainingArguments(**arguments | config.get("args", {}) | changes),
        data_collator=collate,
        train_dataset=Stream() if config.get("stream") else Rows(config.get("rows", 10)),
        eval_dataset=Rows(6),
        callbacks=callbacks,
    )
    folder = trainer.args.output_dir
    own = get_last_checkpoint(folder) if config.get("resumes") and os.path.isdir(folder) else None  # noqa: PTH112
    trainer.train(resume_from_checkpoint=own)
    see("weights", checksum(trainer.model.parameters()))


if __name__ == "__main__":
    if "DIE_IN_SAVE" in os.environ:
        die_in_save(int(os.environ["DIE_IN_SAVE"]))
    stop = os.environ.get("STOP_AT", "")
    for rate in config.get("rates", [0.01]):
        for seed in config.get("seeds", [0]):
            os.environ["STOP_AT"] = stop if os.environ.get("STOP_IN_SEED", str(seed)) == str(seed) else ""
            train(seed, learning_rate=rate)
