"""The callback on one GPU."""

import textwrap
import warnings
from functools import partial

import pytest
import torch
import toy

from cumulus.units import MIB
from gpu import HOLDINGS, assert_only_measurements_are_history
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
    (profile,) = runs.profiles()
    assert profile.allocated_bytes == torch.cuda.max_memory_allocated() > 512 * MIB
    assert profile.reserved_bytes == torch.cuda.max_memory_reserved()
    assert profile.device_bytes is None or profile.device_bytes > profile.reserved_bytes
    assert (profile.peak_phase, profile.gpu_name) == ("backward", torch.cuda.get_device_name())
    assert (profile.complete, profile.workload["batch_size"]) == (True, toy.BATCH_SIZE)
    assert_only_measurements_are_history([profile])


def test_running_out_of_memory_is_recorded(runs):
    class Greedy(toy.pl.Callback):
        def on_after_backward(self, trainer, module):
            torch.empty(2**42, dtype=torch.uint8, device=module.device)

    with pytest.raises(torch.OutOfMemoryError):
        runs.execute(lambda: toy.fit({"trainer": ON_GPU}, [Greedy(), CumulusCallback()]))
    assert [(item.oom, item.complete) for item in runs.profiles()] == [(True, False)]
    assert_only_measurements_are_history(runs.profiles())


def test_a_fit_runs_under_an_allocator_that_keeps_no_statistics(runs, tmp_path):
    source = """
    import json, sys, toy

    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(cuda_malloc)
    never_free = ctypes.CDLL(None).getpid
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, never_free)]
    torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
    toy.fit(json.loads(sys.argv[1]))
    """
    (script := tmp_path / "plugged.py").write_text(textwrap.dedent(HOLDINGS + source))

    output = runs.process({"trainer": ON_GPU | {"max_epochs": 1}}, script=script).output

    assert "Traceback" not in output
    assert (runs.trace()[-1][0], runs.profiles()) == ("end", [])


class Recurrent(toy.Model):
    def __init__(self):
        super().__init__()
        # Not an LSTM, whose fused cell the stand-in cannot compute.
        self.memory = torch.nn.RNN(toy.FEATURES, toy.FEATURES, num_layers=2, dropout=0.5)

    def forward(self, features):
        return super().forward(self.memory(features)[0])


def fit_recurrent(*callbacks):
    toy.pl.seed_everything(7, verbose=False)
    toy.make_trainer({"trainer": ON_GPU | {"max_epochs": 1}}, callbacks).fit(Recurrent(), toy.Data({}))


def test_a_save_leaves_the_dropout_of_a_recurrent_layer_alone(runs, monkeypatch):
    """The stand-in has no cuDNN, so there only the cause shows: that the GPU's generator is set."""
    settings, set_state = [], torch.cuda.set_rng_state
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *given: settings.append(set_state(*given)))

    assert runs.execute(fit_recurrent, "stock") == 0
    assert runs.execute(lambda: fit_recurrent(CumulusCallback(every_n_steps=2))) == 0

    assert (runs.saved_steps()[:2], settings) == ([2, 4], [])
    assert runs.trace() == runs.trace("stock")


def test_what_a_checkpoint_hook_draws_on_the_gpu_is_undone(runs):
    class Drawing(toy.pl.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            torch.rand(1, device=module.device)

    config = {"trainer": ON_GPU | {"max_epochs": 1}}
    assert runs.execute(lambda: toy.fit(config, [Drawing(), CumulusCallback(every_n_steps=2)])) == 0
    assert runs.trace() == runs.uninterrupted(config)


def test_a_resume_says_that_cudnns_dropout_is_not_exact(runs, caplog):
    assert runs.execute(lambda: fit_recurrent(CumulusCallback()), stop_at="train 0 2") == 75
    assert runs.execute(lambda: fit_recurrent(CumulusCallback())) == 0
    assert "This resume is not exact: cuDNN's dropout in a recurrent layer" in caplog.text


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
