"""Starting a trace costs seconds, so each test asks for all of its traces in one call."""

import random
import subprocess

import pytest

from cumulus.errors import CumulusError
from cumulus.units import MIB
from cumulus_predictor import Workload
from cumulus_predictor.catalogue.models import factory_model
from cumulus_predictor.estimation import estimate_all, footprints
from cumulus_predictor.plan import Plan

FACTORIES = """
import lightning
import torch
from torch import nn

from widths import WIDTH


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU(), nn.Linear(WIDTH, WIDTH, bias=False))


def plain():
    return network(), torch.zeros(2, WIDTH)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()
        self.example_input_array = torch.zeros(2, WIDTH)

    def training_step(self, batch, _index):
        loss = self.network(batch).mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Picky(nn.Linear):
    def forward(self, x):
        return super().forward(x).nonzero()


def picky():
    return Picky(4, 4), torch.zeros(2, 4)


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
    *traced, decoder, encoder, refused = estimate_all(workloads + unknown, trace=True)
    for workload, by_formula, by_trace in zip(workloads, estimate_all(workloads), traced, strict=True):
        assert (by_formula.method, by_trace.method) == ("formula", "trace")
        assert by_formula.allocated_bytes == pytest.approx(by_trace.allocated_bytes, rel=0.02), workload
    assert estimate_all(unknown[:2]) == [decoder, encoder]
    assert encoder.notes == ("The model has no causal-lm head, so it ran with head masked-lm.",)
    assert "'nope' is not known to transformers" in str(refused)


def test_factories_are_traced_cached_and_explained(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(FACTORIES)
    (tmp_path / "widths.py").write_text("WIDTH = 2048")
    plans = [
        Plan(Workload(), factory_model(f"{tmp_path}/models.py:{name}"))
        for name in ("plain", "Module", "picky", "pain", "dies")
    ]
    plain, module, *failures = footprints(plans)
    assert plain.peak.breakdown["weights"] == module.peak.breakdown["weights"] == 32 * MIB
    assert plain.peak.breakdown["optimizer state"] == 64 * MIB
    assert module.peak.breakdown["optimizer state"] == 32 * MIB
    assert all(isinstance(failure, CumulusError) for failure in failures)
    picky, misspelt, died = map(str, failures)
    assert "aten.nonzero" in picky
    assert "models.py:" in picky
    assert "Did you mean 'plain'?" in misspelt
    assert "ended with status 3" in died

    def refuse(*_, **__):
        raise ChildProcessError

    monkeypatch.setattr(subprocess, "run", refuse)
    assert footprints(plans[:2]) == [plain, module]
    (tmp_path / "widths.py").write_text("WIDTH = 4096")
    with pytest.raises(ChildProcessError):
        footprints(plans[:1])
