"""The memory profile, with a stand-in for the GPU: counters that the model moves as an allocator's would."""

import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toy

from cumulus.profiles.history import History
from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_profiles
from cumulus.units import GIB, MIB
from cumulus.vram import meter
from cumulus.vram.nvml import GpuReading
from cumulus.vram.watch import MemoryWatch
from cumulus_predictor.kinds.workload import Workload
from lightning_cumulus import CumulusCallback
from lightning_cumulus.profiling import infer_workload

CACHE, CONTEXT = 20 * MIB, 400 * MIB
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


class Gpu:
    peak = 0
    nvml_knows = True

    def use(self, size):
        self.peak = max(self.peak, size)

    def reserved(self, device=None):
        return self.peak and self.peak + CACHE

    def statistics(self, device):
        return {"allocated_bytes": {"all": {"peak": self.peak}}, "reserved_bytes": {"all": {"peak": self.reserved()}}}

    def read(self):
        processes = {os.getpid(): self.reserved() + CONTEXT if self.nvml_knows else None}
        return [GpuReading("GPU-1", 0, "Stand-in", 24 * GIB, 0, processes)]


@pytest.fixture
def gpu(monkeypatch):
    """It has nothing that waits or resets: a use of either would fail."""
    gpu = Gpu()
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda _: SimpleNamespace(name="Stand-in", total_memory=24 * GIB, uuid=1),
        max_memory_allocated=lambda _: gpu.peak,
        max_memory_reserved=gpu.reserved,
        memory_reserved=gpu.reserved,
    )
    for earlier in meter._meters.values():
        earlier.conclude()  # Its thread would read this stand-in too.
    monkeypatch.setattr(meter, "sys", SimpleNamespace(modules={"torch": SimpleNamespace(cuda=cuda, __version__="9")}))
    monkeypatch.setattr(meter, "read_gpus", gpu.read)
    monkeypatch.setattr(meter, "_meters", {})
    monkeypatch.setattr(meter.Meter, "start", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", gpu.statistics)

    def watch(trainer, attempt, rank, has_workload):
        return MemoryWatch(attempt, rank, torch.device("cpu"), partial(infer_workload, trainer))

    monkeypatch.setattr("lightning_cumulus.fit.watch_memory", watch)
    return gpu


def hungry(gpu, **sizes):
    """A fit in which each phase takes that many GiB, or else 1."""

    def use(phase):
        gpu.use(sizes.get(phase, 1) * GIB)

    class Model(toy.Model):
        def on_fit_start(self):
            use("load")

        def forward(self, features):
            use("forward" if self.training else "validation")
            return super().forward(features)

        def backward(self, loss):
            use("backward")
            loss.backward()

        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            use("optimizer")

    return lambda: toy.make_trainer({"trainer": {"max_epochs": 1}}).fit(Model(), toy.Data({}))


def workload_of(runs, gpu, network, loss, batches, optimizer=torch.optim.AdamW, **options):
    class Model(toy.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network.train()

        def training_step(self, batch):
            gpu.use(GIB)
            return loss(batch)

        def configure_optimizers(self):
            return optimizer([value for value in self.parameters() if value.requires_grad])

    callback = CumulusCallback(skip_frozen=True)
    options |= {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "max_epochs": 1}
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    assert runs.execute(lambda: toy.pl.Trainer(callbacks=[callback], **options).fit(Model(), loader)) == 0
    (profile,) = History().profiles()
    assert Workload.from_dict(profile.workload).to_dict() == profile.workload
    return Workload.from_dict(profile.workload), callback.last_checkpoint


def test_a_run_on_the_cpu_leaves_no_profile(runs):
    assert runs.here({"trainer": {"max_epochs": 1}}) == 0
    assert History().profiles() == runs.events("profile") == []


@pytest.mark.parametrize("phase", ["load", "forward", "backward", "optimizer", "validation"])
def test_a_standalone_runs_peak_and_its_phase_reach_the_history(runs, gpu, phase):
    assert runs.execute(hungry(gpu, **{phase: 3}), PYTORCH_ALLOC_CONF="expandable_segments:True") == 0
    (profile,) = History().profiles()
    assert (profile.peak_phase, profile.complete, profile.oom) == (phase, True, False)
    assert (profile.allocated_bytes, profile.reserved_bytes) == (3 * GIB, 3 * GIB + CACHE)
    assert profile.device_bytes == 3 * GIB + CACHE + CONTEXT
    assert (profile.gpu_name, profile.largest_batch_shape) == ("Stand-in", [toy.BATCH_SIZE, toy.FEATURES])
    assert (profile.versions, profile.allocator_settings) == ({"torch": "9"}, "expandable_segments:True")
    assert Workload.from_dict(profile.workload).expandable_segments
    assert runs.events("profile")[-1].fields["profile"]["id"] == profile.id


def test_what_nvml_does_not_know_stays_unknown(runs, gpu):
    gpu.nvml_knows = False
    assert runs.execute(hungry(gpu)) == 0
    assert [(item.allocated_bytes, item.device_bytes) for item in History().profiles()] == [(GIB, None)]


def test_cache_that_is_given_back_while_nvml_answers_does_not_pass_for_context(runs, gpu, monkeypatch):
    def read_then_empty_cache():
        readings, gpu.peak = gpu.read(), 0
        return readings

    monkeypatch.setattr(meter, "read_gpus", read_then_empty_cache)
    assert runs.execute(hungry(gpu)) == 0
    assert History().profiles()[0].device_bytes == GIB + CACHE + CONTEXT


def test_running_out_of_memory_is_a_lower_bound_and_a_preemption_is_incomplete(runs, gpu):
    with pytest.raises(RuntimeError, match="out of memory"):
        runs.execute(hungry(gpu), stop_at="train 0 1", SIGNAL="raise", MESSAGE="CUDA out of memory.")
    gpu.peak = 0
    assert runs.execute(hungry(gpu), stop_at="train 0 1") == 75
    facts = [(item.attempt, item.oom, item.complete, item.workload["batch_size"]) for item in History().profiles()]
    assert facts == [(1, True, False, 4), (2, False, False, 4)]


def test_a_peak_stands_when_the_script_resets_its_counters(runs, gpu, monkeypatch):
    monkeypatch.setattr(toy.Model, "on_train_epoch_end", lambda _: setattr(gpu, "peak", 0))
    assert runs.execute(hungry(gpu, backward=2)) == 0
    assert History().profiles()[0].allocated_bytes == 2 * GIB


def test_memory_that_a_job_uses_outside_a_fit_is_not_laid_to_its_workload(runs, gpu, tmp_path):
    attempt = Attempt(folder=RunFolder(tmp_path / "job"), number=1, checkpoint_url=str(tmp_path / "store"))

    def script():
        hungry(gpu, forward=2)()
        gpu.use(5 * GIB)
        hungry(gpu, forward=3)()

    assert runs.execute(script, **attempt.to_environment()) == 0
    facts = [(item.allocated_bytes, item.workload is not None) for item in read_profiles(attempt.folder)]
    assert facts == [(2 * GIB, True), (5 * GIB, False)]
    assert History().profiles() == []  # The scheduler adds a job's.


def test_a_plain_modules_workload(runs, gpu):
    network = torch.nn.Conv2d(3, 2, 3)
    workload, _ = workload_of(
        *(runs, gpu, network, lambda batch: network(batch).sum(), [torch.ones(5, 3, 8, 12), torch.ones(2, 3, 8, 12)]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        precision="bf16-mixed",
        accumulate_grad_batches=2,
    )
    expected = {"parameters": 56, "batch_size": 5, "image_size": "8x12", "optimizer": "sgd-momentum"}
    expected |= {"weights_dtype": "fp32", "autocast_dtype": "bf16", "gradient_accumulation": 2, "sharding": "none"}
    assert expected.items() <= workload.to_dict().items()


def test_a_lora_language_models_workload_and_its_small_checkpoint(runs, gpu):
    import peft
    import transformers

    from cumulus_predictor import estimate

    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, vocab_size=20_000))
    base.gradient_checkpointing_enable()
    network = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    batches = [transformers.BatchEncoding({"input_ids": torch.ones(2, size, dtype=torch.long)}) for size in (5, 9, 7)]
    workload, checkpoint = workload_of(
        runs, gpu, network, lambda batch: network(**batch, labels=batch["input_ids"]).loss, batches
    )
    expected = {"head": "causal-lm", "batch_size": 2, "sequence_length": 9, "variable_length": True}
    expected |= {"lora_rank": 4, "lora_targets": ["q_proj", "v_proj"], "gradient_checkpointing": True}
    assert expected.items() <= workload.to_dict().items()
    weight_bytes = sum(value.nbytes for value in network.parameters())
    assert estimate(workload).allocated_bytes > weight_bytes
    assert Path(checkpoint).stat().st_size < weight_bytes / 20


def test_a_diffusion_models_workload(runs, gpu):
    import diffusers

    unet = diffusers.UNet2DModel(
        in_channels=4,
        out_channels=4,
        block_out_channels=[32],
        layers_per_block=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
    )
    workload, _ = workload_of(runs, gpu, unet, lambda batch: unet(batch, 1).sample.sum(), [torch.ones(3, 4, 8, 8)])
    assert (workload.batch_size, workload.image_size, workload.vae) == (3, 64, "cached")
    assert workload.config["_class_name"] == "UNet2DModel"
