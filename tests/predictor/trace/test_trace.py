"""Starting a trace costs seconds, so each test asks for all of its traces in one call."""

import random
import subprocess

import pytest

from cumulus.errors import CumulusError
from cumulus.units import MIB
from cumulus_predictor import Workload, estimate
from cumulus_predictor.estimation import estimate_all, footprints
from cumulus_predictor.kinds.factory.model import factory_model
from cumulus_predictor.plan import Plan

FACTORIES = """
import lightning
import torch
import torchmetrics
from torch import nn

from widths import WIDTH


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU(), nn.Linear(WIDTH, WIDTH, bias=False))


def plain():
    return network(), torch.zeros(2, WIDTH)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(2, WIDTH)

    def configure_model(self):
        self.network = network()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WIDTH, average="macro")
        self.overlap = torchmetrics.Accuracy("binary")

    def training_step(self, batch, _index):
        logits = self.network(batch)
        loss = logits.mean()
        self.log("accuracy", self.accuracy(logits, torch.zeros(2, dtype=torch.long, device=batch.device)))
        self.overlap(logits, (logits > 0).long())
        self.log("loss", loss)
        self.logger.experiment.add_scalar("loss", 0)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, self.trainer.estimated_stepping_batches)]


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = network()

    def setup(self, stage):
        self.critic = network()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.zeros(4, WIDTH), batch_size=2)

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.critic(self.generator(batch)).mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return torch.optim.Adam(self.generator.parameters()), torch.optim.Adam(self.critic.parameters())


class Picky(nn.Linear):
    def forward(self, x):
        return super().forward(x).nonzero()


def picky():
    return Picky(4, 4), torch.zeros(2, 4)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(network() for _ in range(4))

    def forward(self, x):
        choices, result = self.router(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            result[choices == number] = expert(x[choices == number])
        return result[x[:, 0] > 0]


def mixture():
    return Mixture(), torch.zeros(4096, WIDTH)


def dies():
    import os

    os._exit(3)
"""


def test_the_formula_is_within_two_percent_of_the_trace_and_unknown_models_are_traced(random_workloads):
    workloads = [workload for _, workload in random_workloads(random.Random(0), 1)]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    unknown = [
        Workload(config={"model_type": name, **sizes}, sequence_length=32) for name in ("olmo2", "mpnet", "nope")
    ]
    convolutional = Workload(
        config={"model_type": "convnext", "num_channels": 3, "depths": [1] * 4},
        lora_rank=4,
        gradient_checkpointing=True,
    )
    mixture = Workload(
        config={"model_type": "mixtral", "vocab_size": 8, "num_key_value_heads": 2, **sizes},
        sequence_length=32,
        lora_rank=4,
        quantization="nf4",
        transformers_version="4.48",
    )
    results = estimate_all([*workloads, mixture, convolutional, *unknown], trace=True)
    *traced, packed, adapted, decoder, encoder, refused = results
    assert packed.breakdown["weights"] == pytest.approx(estimate(mixture).breakdown["weights"], rel=0.02)
    assert "all of its linear layers got adapters" in adapted.notes[0]
    assert "no gradient checkpointing" in adapted.notes[1]
    for workload, by_formula, by_trace in zip(workloads, estimate_all(workloads), traced, strict=True):
        assert (by_formula.method, by_trace.method) == ("formula", "trace")
        assert by_formula.allocated_bytes == pytest.approx(by_trace.allocated_bytes, rel=0.02), workload
    assert estimate_all(unknown[:2]) == [decoder, encoder]
    assert encoder.notes == ("The model has no causal-lm head, so it ran with head masked-lm.",)
    assert "'nope' is not known to transformers" in str(refused)


def test_denoisers_with_inputs_of_their_own_are_traced_or_name_what_they_need():
    small = {"num_layers": 1, "num_attention_heads": 2, "in_channels": 4, "patch_size": 2}
    unet = {"block_out_channels": [32, 32], "layers_per_block": 1, "num_attention_heads": 2}
    configs = {
        "HunyuanDiT2DModel": small | {"hidden_size": 176},
        "HunyuanVideo15Transformer3DModel": small | {"num_refiner_layers": 1},
        "HiDreamImageTransformer2DModel": small
        | {
            "num_single_layers": 1,
            "caption_channels": [64, 64],
            "llama_layers": [0, 1],
            "axes_dims_rope": [64, 32, 32],
        },
        "UNetSpatioTemporalConditionModel": unet
        | {"down_block_types": ["CrossAttnDownBlockSpatioTemporal"] * 2, "num_frames": 3}
        | {"up_block_types": ["CrossAttnUpBlockSpatioTemporal"] * 2},
        "ControlNetModel": unet | {"down_block_types": ["DownBlock2D"] * 2},
    }
    jobs = [Workload(config={"_class_name": name, **config}, image_size=64) for name, config in configs.items()]
    *traced, video, refused = estimate_all(jobs)
    assert [getattr(result, "method", result) for result in (*traced, video)] == ["trace"] * 4
    assert video.assumed["frames"] == 3
    assert "needs inputs that its config does not describe (controlnet_cond)" in str(refused)


def test_factories_are_traced_cached_and_explained(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(FACTORIES)
    (tmp_path / "widths.py").write_text("WIDTH = 2048")
    plans = [
        Plan(Workload(), factory_model(f"{tmp_path}/models.py:{name}"))
        for name in ("plain", "Module", "Adversaries", "mixture", "picky", "pain", "dies")
    ]
    plain, module, manual, mixture, *failures = footprints(plans)
    assert plain.peak.breakdown["weights"] == module.peak.breakdown["weights"] == 32 * MIB
    assert plain.peak.breakdown["optimizer state"] == 64 * MIB
    assert module.peak.breakdown["optimizer state"] == 32 * MIB
    assert (manual.peak.breakdown["weights"], manual.peak.breakdown["optimizer state"]) == (64 * MIB, 128 * MIB)
    assert "It was taken to select everything. The model routes tokens" in " ".join(mixture.notes)
    assert mixture.peak.breakdown["optimizer state"] == pytest.approx(4 * 64 * MIB, rel=0.01)
    assert all(isinstance(failure, CumulusError) for failure in failures)
    picky, misspelt, died = map(str, failures)
    assert "aten.nonzero" in picky
    assert "models.py:" in picky
    assert "`cumulus rehearse -- python train.py`" in picky
    assert "Did you mean 'plain'?" in misspelt
    assert "ended with status 3" in died

    def refuse(*_, **__):
        raise ChildProcessError

    monkeypatch.setattr(subprocess, "run", refuse)
    assert footprints(plans[:2]) == [plain, module]
    (tmp_path / "widths.py").write_text("WIDTH = 4096")
    with pytest.raises(ChildProcessError):
        footprints(plans[:1])
