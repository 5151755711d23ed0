"""State that a script keeps outside any state dict is put back, or the resume says that it is not."""

import copy
import random
from collections import defaultdict, deque

import pytest
import torch
import torchmetrics
import toy
from lightning.pytorch.callbacks import ModelPruning, TQDMProgressBar
from torch.nn.utils import prune

from cumulus.errors import CumulusError
from lightning_cumulus import CumulusCallback

PLACES = ["train 0 2", "train 1 5", "train 2 1"]


def script(build, protection=None, **trainer):
    """`build` gives the module and its callbacks."""

    def run():
        toy.pl.seed_everything(1, verbose=False)
        model, *callbacks = build()
        callbacks += [CumulusCallback()] if protection is None else protection
        fitter = toy.make_trainer({"trainer": trainer}, callbacks)
        fitter.fit(model, toy.Data({}))
        results = [
            *model.state_dict().values(),
            *(value for item in callbacks for value in getattr(item, "out", list)()),
        ]
        toy.Witness().write(fitter, "end", list(model.state_dict()), toy.checksum(results))

    return run


@pytest.fixture
def resumes_exactly(runs, caplog):
    def check(build, **trainer):
        assert runs.execute(script(build, [], **trainer), "stock") == 0
        statuses = [runs.execute(script(build, **trainer), stop_at=place) for place in (*PLACES, None)]
        assert statuses == [75] * len(PLACES) + [0]
        assert runs.trace() == runs.trace("stock")
        assert "not exact" not in caplog.text

    return check


class Remembering(toy.Model):
    """It averages the epoch's losses by hand, as Lightning's manual suggests."""

    def __init__(self):
        super().__init__()
        self.steps, self.losses, self.total, self.by_label = 0, [], torch.zeros(()), defaultdict(lambda: 0.0)

    def on_train_start(self):
        self.watched = [self.temperature]

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.losses.append(super().training_step(batch, batch_idx) * self.steps / (1 + self.total))
        self.total += self.losses[-1].detach()
        self.by_label[int(batch[1][0])] += 1
        return self.losses[-1]

    def on_train_epoch_end(self):
        self.log_dict({"mean": torch.stack(self.losses).mean(), "zeros": self.by_label[0]})
        self.log("temperature", self.watched[0])
        self.reset()

    def reset(self):
        self.steps = 0
        self.losses.clear()


def test_what_the_module_keeps_in_plain_attributes_is_put_back(resumes_exactly):
    resumes_exactly(lambda: [Remembering()])


class Centring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.mean, self.extremes = 0, None, torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())

    def forward(self, hidden):
        if self.training:
            self.calls += 1
            self.mean = hidden.detach().mean() + (0 if self.mean is None else self.mean / 2)
            self.extremes.update(self.mean)
        return hidden if self.mean is None else hidden / self.calls - self.mean * self.extremes.compute()["max"]


class ChangingDropout(toy.pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 0:
            module.body[2].p = 0.1


def test_what_submodules_keep_is_put_back(resumes_exactly):
    def build():
        model = toy.Model()
        model.body.append(Centring())
        torch.nn.utils.spectral_norm(model.head)
        return model, ChangingDropout()

    resumes_exactly(build)


class Averaging(TQDMProgressBar):
    """What it inherits changes too, and is not the script's to worry about."""

    def on_fit_start(self, trainer, module):
        self.body = {name: value.detach().clone() for name, value in module.body.named_parameters()}
        self.head = copy.deepcopy(module.head)
        self.decay = torch.optim.lr_scheduler.LambdaLR(trainer.optimizers[0], lambda step: 1 / (1 + step))

    def on_before_zero_grad(self, trainer, module, optimizer):
        for name, value in module.body.named_parameters():
            self.body[name].data.lerp_(value.data, 0.1)
        self.head.weight.data.lerp_(module.head.weight.data, 0.1)
        self.decay.step()

    def out(self):
        return [*self.body.values(), self.head.weight]


def test_a_callbacks_tensors_and_objects_with_a_state_dict_are_put_back(resumes_exactly):
    resumes_exactly(lambda: [toy.Model(), Averaging()], enable_progress_bar=True)


def test_other_attributes_start_anew_and_are_named_unless_the_script_saves_them(runs, caplog, monkeypatch):
    class Memory:
        def __init__(self):
            self.batches = deque([0, 0], maxlen=2)

    class Logging(toy.Model):
        def __init__(self):
            super().__init__()
            self.seen, self.is_ready, self.steps, self.memory = [], False, 0, Memory()
            self.head.calls, self.head.labels, self.body.bank = 0, set(), torch.zeros(1000)

        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(batch_idx)
            self.memory.batches.append(batch_idx)
            self.is_ready, self.steps = True, self.steps + 1
            self.head.calls += 1
            self.head.labels.add(batch_idx)
            self.body.bank += 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["steps"] = self.steps

        def on_load_checkpoint(self, checkpoint):
            self.steps = checkpoint["steps"]

    class Counter(toy.pl.Callback):
        def on_train_start(self, trainer, module):
            self.first = copy.deepcopy(module.blocks)

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.count = trainer.datamodule.level = trainer.train_dataloader.dataset.level = trainer.global_step

    monkeypatch.setattr("lightning_cumulus.state.attributes.MOST_BYTES", 1000)
    models = [Logging(), Logging()]
    assert runs.execute(script(lambda: [models[0], Counter()]), stop_at="train 2 3") == 75
    assert runs.execute(script(lambda: [models[1], Counter()])) == 0
    assert (models[1].seen, models[1].head.calls) == ([4, 5], 2)
    assert (
        "start anew: module.seen, module.is_ready, module.memory, Counter.count, Counter.first.state_dict(), "
        "module.body.bank, module.head.calls, module.head.labels, Data.level, Samples.level. "
    ) in caplog.text


@pytest.mark.parametrize(
    ("options", "trainer"),
    [({}, {}), ({"make_pruning_permanent": False, "use_lottery_ticket_hypothesis": False}, {"limit_val_batches": 0})],
)
def test_pruning(resumes_exactly, options, trainer):
    def build():
        model = toy.Model()
        if options:  # The lottery ticket cannot copy a layer that is pruned already.
            prune.random_unstructured(model.head, "weight", 0.2)
        return model, ModelPruning("l1_unstructured", amount=0.2, **options)

    resumes_exactly(build, **trainer)


def test_start_hooks_draw_the_same_again(resumes_exactly):
    class Resampling(toy.Model):
        def on_train_start(self):
            self.scale = 1 + random.random()

        def on_train_epoch_start(self):
            self.epoch_weight = self.scale * float(torch.rand(()))

    resumes_exactly(lambda: [Resampling()])


class Distilling(toy.Model):
    def on_fit_start(self):
        torch.nn.init.eye_(self.head.weight)
        torch.nn.utils.parametrizations.weight_norm(self.blocks[0])

    def on_train_start(self):
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def forward(self, features):
        return super().forward(features) + (self.teacher.weight.sum(1) if hasattr(self, "teacher") else 0)


def test_start_hooks_that_initialise_weights_or_add_layers(resumes_exactly):
    resumes_exactly(lambda: [Distilling()])


def test_a_finished_fit_gets_the_layers_that_its_start_hooks_added(runs):
    assert runs.execute(script(lambda: [Distilling()], max_epochs=1), SLURM_JOB_ID=7) == 0
    assert (
        runs.execute(script(lambda: [Distilling()], max_epochs=1), "again", SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1) == 0
    )
    assert runs.trace("again") == runs.trace()[-1:]


def test_layers_that_nothing_adds_again_fail_the_resume(runs, caplog):
    class Growing(toy.Model):
        def on_train_epoch_end(self):
            self.blocks.append(torch.nn.Linear(16, 16))

    assert runs.execute(script(lambda: [Growing()]), stop_at="train 1 1") == 75
    with pytest.raises(RuntimeError, match=r"Unexpected key.*blocks\.2"):
        runs.execute(script(lambda: [Growing()]))
    assert "`on_load_checkpoint` can add what training had added" in caplog.text


class Unfreezing(toy.Model):
    def on_train_epoch_start(self):
        (optimizer,) = self.trainer.optimizers
        for state in optimizer.state.values():
            state["exp_avg"].zero_()
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": self.body.parameters(), "lr": 0.1})

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.01)


class Switching(toy.Model):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self):
        return (torch.optim.RMSprop if self.current_epoch else torch.optim.Adam)(self.parameters(), 0.01)


@pytest.mark.parametrize("kind", [Unfreezing, Switching])
def test_optimizers_that_a_start_hook_changes(resumes_exactly, kind):
    resumes_exactly(lambda: [kind()])


def test_a_resume_that_cannot_work_names_the_cause_and_the_way_out(runs, caplog, monkeypatch):
    assert runs.here({}, stop_at="train 0 2") == 75
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim, "Adam", torch.optim.SGD)
        with pytest.raises(CumulusError, match="trained with Adam, and the script now has SGD"):
            runs.here({})
    assert "Could not resume from" in caplog.text
    assert "CUMULUS_RESUME=0" in caplog.text
    assert runs.here({}) == 0
    assert runs.trace() == runs.uninterrupted({})


def test_a_dataset_that_changes_under_running_workers_is_reported(runs, caplog, monkeypatch):
    def tell_epoch(module):
        module.trainer.train_dataloader.dataset.epoch = module.current_epoch

    monkeypatch.setattr(toy.Model, "on_train_epoch_start", tell_epoch)
    config = {"workers": 1, "persistent": True}
    assert [runs.here(config, stop_at="train 2 2"), runs.here(config)] == [75, 0]
    assert "a start hook changes a dataset" in caplog.text
