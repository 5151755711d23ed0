"""What only a real GPU can show."""

import warnings
from functools import partial

import pytest
import torch
import toy

from cumulus.units import MIB
from cumulus.vram.history import History
from lightning_cumulus import CumulusCallback

pytestmark = pytest.mark.cuda

ON_GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True)
def fresh_counters():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.mark.parametrize(
    "trainer",
    [{}, {"precision": "16-mixed"}, {"strategy": "cumulus"}, {"strategy": "cumulus_sharded"}],
    ids=str,
)
def test_a_preempted_run_equals_an_uninterrupted_one(runs, tmp_path, trainer):
    config = {"workers": 1, "cumulus": {"every_n_steps": 4}, "trainer": ON_GPU | trainer}
    process = partial(runs.process, config, CUBLAS_WORKSPACE_CONFIG=":4096:8")
    process("whole", STOCK="" if "strategy" in trainer else 1, CUMULUS_HOME=tmp_path / "other home")
    process(stop_at="train 0 3", expect=75)
    process(stop_at="validation 1 1", expect=75)
    process()
    assert runs.trace() == runs.trace("whole")


def test_the_profile_is_what_torch_counted_and_its_counters_stand(runs):
    class Spike(toy.pl.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 2:
                torch.empty(512 * MIB, dtype=torch.uint8, device=module.device)

    assert runs.execute(lambda: toy.fit({"trainer": ON_GPU}, [Spike(), CumulusCallback()])) == 0
    (profile,) = History().profiles()
    assert profile.allocated_bytes == torch.cuda.max_memory_allocated() > 512 * MIB
    assert profile.reserved_bytes == torch.cuda.max_memory_reserved()
    assert profile.device_bytes is None or profile.device_bytes > profile.reserved_bytes
    assert (profile.peak_phase, profile.gpu_name) == ("backward", torch.cuda.get_device_name())
    assert (profile.complete, profile.workload["batch_size"]) == (True, toy.BATCH_SIZE)


def test_running_out_of_memory_is_recorded(runs):
    class Greedy(toy.pl.Callback):
        def on_after_backward(self, trainer, module):
            torch.empty(2**42, dtype=torch.uint8, device=module.device)

    with pytest.raises(torch.OutOfMemoryError):
        runs.execute(lambda: toy.fit({"trainer": ON_GPU}, [Greedy(), CumulusCallback()]))
    assert [(item.oom, item.complete) for item in History().profiles()] == [(True, False)]


class Linear(toy.pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2048, 2048)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit_linear(runs, steps, *callbacks):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    trainer = toy.pl.Trainer(**ON_GPU, **options, callbacks=list(callbacks))
    assert runs.execute(lambda: trainer.fit(Linear(), torch.utils.data.DataLoader(torch.ones(steps, 2048)))) == 0


def test_a_save_takes_no_gpu_memory(runs):
    class Between(toy.pl.Callback):
        """The rise from the end of one batch to the start of the next, which is where a save happens."""

        def __init__(self):
            self.rises = []

        def on_train_batch_end(self, *_):
            torch.cuda.reset_peak_memory_stats()
            self.level = torch.cuda.memory_allocated()

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step:
                self.rises.append(torch.cuda.max_memory_allocated() - self.level)

    between = Between()
    fit_linear(runs, 4, between, CumulusCallback(every_n_steps=1))
    assert len(runs.stores()[0].committed()) == 2
    assert max(between.rises) < MIB


def test_no_step_waits_for_the_gpu_more_often_than_without_the_callback(runs):
    def waits(steps, *callbacks):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                fit_linear(runs, steps, *callbacks)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(item.message) for item in seen)

    assert waits(5) > 0
    assert waits(25, CumulusCallback()) - waits(5, CumulusCallback()) == waits(25) - waits(5)
