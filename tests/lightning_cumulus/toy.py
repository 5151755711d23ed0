"""A small training script whose every part can be switched, and which writes down what it sees.

It is told what to be by a JSON object, as its argument or through `fit`, and where to be signalled by `STOP_AT`.
"""

import json
import os
import random
import resource
import signal
import sys
import threading
import time
import zlib
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

SAMPLES, BATCH_SIZE, FEATURES = 24, 4, 6


def augment(index):
    noise = torch.rand(FEATURES) + float(np.random.standard_normal()) + random.random()
    return torch.sin(torch.arange(FEATURES) * (index + 1.0)) + noise / 10, index % 3, index


class Samples(data.Dataset):
    def __init__(self, size, loads=None, generator=None):
        self.size, self.loads, self.generator = size, loads, generator

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.loads:
            with open(self.loads, "a") as log:  # noqa: PTH123
                log.write(f"{int(index)}\n")
        if self.generator == "late":
            self.generator = np.random.default_rng(5)
        features, label, index = augment(int(index))
        return features + (float(self.generator.random()) if self.generator else 0), label, index


class Stream(data.IterableDataset):
    """Shuffles through a buffer, with the generator that dropout uses too."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker = data.get_worker_info()
        buffer = []
        for index in range(worker.id, self.size, worker.num_workers) if worker else range(self.size):
            buffer.append(index)
            if len(buffer) > 5:
                yield augment(buffer.pop(int(torch.randint(len(buffer), ()))))
        yield from map(augment, buffer)


class ShufflingInPlace(data.Sampler):
    """Each epoch's order depends on the one before."""

    def __init__(self, size):
        self.order = list(range(size))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class DrawingLazily(ShufflingInPlace):
    def __iter__(self):
        left = sorted(self.order)
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class Subclassed(data.DataLoader):
    def __iter__(self):
        for features, labels, indices in super().__iter__():
            yield features * 2, labels, indices


def make_loader(config, size, *, train):
    kind = config.get("data", "shuffled") if train else "ordered"
    workers = int(os.environ.get("WORKERS", config.get("workers", 0)))
    options = {"batch_size": BATCH_SIZE, "num_workers": workers, "persistent_workers": config.get("persistent", False)}
    generator = {"own_generator": np.random.default_rng(5), "late_generator": "late"}.get(kind)
    samples = Samples(size, os.environ.get("LOADS") if train else None, generator)
    if kind == "stream":
        return data.DataLoader(Stream(size), **options)
    if kind in ("in_place", "lazy"):
        return data.DataLoader(
            samples, sampler=(DrawingLazily if kind == "lazy" else ShufflingInPlace)(size), **options
        )
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(samples, shuffle=True, **options)
    if kind in ("max_size_cycle", "min_size"):
        short = data.DataLoader(Samples(size // 3), shuffle=True, **options)
        return CombinedLoader({"long": data.DataLoader(samples, shuffle=True, **options), "short": short}, kind)
    if kind == "generator":
        options["generator"] = torch.Generator().manual_seed(3)
    return (Subclassed if kind == "subclass" else data.DataLoader)(samples, shuffle=train, **options)


class Data(pl.LightningDataModule):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def train_dataloader(self):
        size = self.config.get("samples", SAMPLES)
        if self.trainer.reload_dataloaders_every_n_epochs:
            size += BATCH_SIZE * (self.trainer.current_epoch + random.randrange(2))
        return make_loader(self.config, size, train=True)

    def val_dataloader(self):
        return make_loader(self.config, 3 * BATCH_SIZE * self.trainer.world_size, train=False)


class Model(pl.LightningModule):
    def __init__(self, config=None, width=16):
        super().__init__()
        self.save_hyperparameters("width")
        self.config = config = config or {}
        self.automatic_optimization = not config.get("manual")
        normalise = torch.nn.BatchNorm1d(width) if config.get("batch_norm") else torch.nn.Identity()
        self.body = torch.nn.Sequential(torch.nn.Linear(FEATURES, width), normalise, torch.nn.Dropout(0.3))
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(2))
        self.head = torch.nn.Linear(width, 3)
        self.register_buffer("temperature", torch.ones(()))
        self.epoch_weight = 1
        self.body.requires_grad_(not config.get("frozen"))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        scores = (torchmetrics.Precision, torchmetrics.Recall)
        self.scores = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=3, average="macro") for kind in scores]
        )

    def forward(self, features):
        hidden = self.body(features)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.head(hidden) / self.temperature

    def on_train_epoch_start(self):
        self.temperature *= 0.9
        self.epoch_weight = 1 + self.current_epoch / 10

    def training_step(self, batch, batch_idx):
        features, labels, _ = map(torch.cat, zip(*batch.values(), strict=True)) if isinstance(batch, dict) else batch
        assert self.device == features.device
        logits = self(features)
        loss = torch.nn.functional.cross_entropy(logits, labels) * self.epoch_weight
        self.accuracy(logits, labels)
        self.scores.update(logits, labels)
        self.log("loss", loss, on_epoch=True, sync_dist=self.trainer.world_size > 1, batch_size=len(labels))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for period, optimizer in enumerate(self.optimizers(), 2):
                if (batch_idx + 1) % period == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        return loss

    def on_train_epoch_end(self):
        self.log_dict(self.scores.compute(), sync_dist=True)
        self.scores.reset()

    def validation_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("val_loss", loss + self.config.get("worsens", 0) * self.current_epoch, sync_dist=True)

    def configure_optimizers(self):
        if not self.automatic_optimization:
            rest = [*self.body.parameters(), *self.blocks.parameters()]
            return [torch.optim.Adam(rest, 0.01), torch.optim.SGD(self.head.parameters(), 0.01, momentum=0.9)]
        optimizer = torch.optim.Adam([value for value in self.parameters() if value.requires_grad], 0.01)
        schedulers = torch.optim.lr_scheduler
        if self.config.get("scheduler") == "plateau":
            schedule = {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0), "monitor": "val_loss"}
        elif self.config.get("scheduler") == "one_cycle":
            steps = self.trainer.estimated_stepping_batches
            schedule = {"scheduler": schedulers.OneCycleLR(optimizer, 0.05, total_steps=steps), "interval": "step"}
        else:
            schedule = {"scheduler": schedulers.ExponentialLR(optimizer, 0.7)}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def checksum(tensors):
    wholes = (value.full_tensor() if hasattr(value, "full_tensor") else value for value in tensors)
    return zlib.crc32(repr([value.tolist() for value in wholes]).encode())


def wait_for_writes():
    for thread in threading.enumerate():
        if thread.name == "cumulus checkpoint":
            thread.join()


class Witness(pl.Callback):
    """Appends what it sees to `TRACE`, and sends `SIGNAL` at the place that `STOP_AT` names, such as "train 1 3"."""

    def write(self, trainer, *facts):
        with Path(f"{os.environ['TRACE']}.{trainer.global_rank}").open("a") as trace:
            trace.write(json.dumps(facts) + "\n")

    def reach(self, trainer, *place):
        ranks = os.environ.get("STOP_RANKS", str(trainer.global_rank))
        if " ".join(map(str, place)) != os.environ.get("STOP_AT") or str(trainer.global_rank) not in ranks:
            return
        name = os.environ.get("SIGNAL", "SIGTERM")
        if name == "wait":
            print("waiting", flush=True)
            while not Path(f"{os.environ['TRACE']}.go").exists():
                time.sleep(0.01)
        elif name == "raise":
            raise RuntimeError(os.environ.get("MESSAGE", "a bug"))
        else:
            if name == "SIGKILL":  # So that the test knows which checkpoint is the last.
                wait_for_writes()
            os.kill(0 if os.environ.get("WHOLE_GROUP") else os.getpid(), signal.Signals[name])

    def setup(self, trainer, module, stage):
        self.reach(trainer, "setup")

    def on_sanity_check_start(self, trainer, module):
        self.reach(trainer, "sanity")

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.reach(trainer, "train", trainer.current_epoch, batch_idx)
        parts = list(batch.values()) if isinstance(batch, dict) else [batch]
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        seen = [part[2].tolist() for part in parts], checksum(part[0] for part in parts)
        self.write(trainer, "train", trainer.current_epoch, batch_idx, trainer.global_step, rate, *seen)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        if not trainer.sanity_checking:
            self.reach(trainer, "validation", trainer.current_epoch, batch_idx)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.write(trainer, "validation", trainer.current_epoch, float(trainer.callback_metrics["val_loss"]))

    def on_train_epoch_end(self, trainer, module):
        self.reach(trainer, "epoch_end", trainer.current_epoch)
        metrics = {name: float(value) for name, value in sorted(trainer.callback_metrics.items())}
        self.write(trainer, "epoch_end", trainer.current_epoch, metrics)


def make_trainer(config, protection=None):
    """`protection` gives the callbacks that are to make the run resumable. By default it is Cumulus's."""
    if protection is None:
        from lightning_cumulus import CumulusCallback

        protection = [CumulusCallback(**config.get("cumulus", {}))]
    extras = {
        "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 2, 1: 3}),
        "early_stopping": lambda: callbacks.EarlyStopping("val_loss", patience=2),
        "best": lambda: callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2),
        "by_steps": lambda: callbacks.ModelCheckpoint("by_steps", every_n_train_steps=5, save_last=True),
        "averaging": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    }
    options = {"max_epochs": 3, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    options |= {
        "enable_checkpointing": bool({"best", "by_steps"} & {*config.get("callbacks", ())}),
        "enable_model_summary": False,
    }
    if config.get("scaler"):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=4)
        options["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    if "strategy" in config:
        from lightning_cumulus import CumulusStrategy

        options["strategy"] = CumulusStrategy(**config["strategy"])
    return pl.Trainer(
        callbacks=[Witness(), *protection, *(extras[name]() for name in config.get("callbacks", ()))],
        **options | config.get("trainer", {}),
    )


def fit(config, protection=None):
    pl.seed_everything(config.get("seed", 7), verbose=False)
    trainer = make_trainer(config, protection)
    model = Model(config, int(os.environ.get("WIDTH", config.get("width", 16))))
    if os.environ.get("OTHER_BASE"):
        torch.nn.init.ones_(model.body[0].weight)
    trainer.fit(model, Data(config), ckpt_path=os.environ.get("CKPT_PATH"))
    best = sorted(Path(path).name for item in trainer.callbacks for path in getattr(item, "best_k_models", ()))
    if config.get("then_validate"):
        trainer.validate(model, Data(config), ckpt_path="best", verbose=False)
    Witness().write(trainer, "end", trainer.global_step, checksum(model.state_dict().values()), best)
    return trainer


if __name__ == "__main__":
    if size := int(os.environ.get("LARGEST_FILE", "0")):  # A longer write then fails, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    fit(json.loads(sys.argv[1]), [] if os.environ.get("STOCK") else None)
