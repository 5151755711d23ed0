"""Everything about a fit's progress: taking it down at a step boundary, and taking it up again."""

import logging
import pickle
from typing import Any, Literal

import torch

from cumulus.snapshot import snapshot
from lightning_cumulus import rank_state
from lightning_cumulus.adapter import Internals, load_loop_state, loop_data, loop_state
from lightning_cumulus.buckets import BucketOrder
from lightning_cumulus.checkpoints import left_out, shards
from lightning_cumulus.checkpoints.files import FORMAT_VERSION, KEY, check_version
from lightning_cumulus.data.feed import Feed
from lightning_cumulus.data.loaders import Observer
from lightning_cumulus.module_attributes import ModuleAttributes
from lightning_cumulus.options import Options
from lightning_cumulus.ranks import Ranks
from lightning_cumulus.signals import StopFlag

Stage = Literal["before_batch", "after_batch", "finished"]
"""After a batch, any validation that is due on it is still to come."""

logger = logging.getLogger("cumulus")


class Progress:
    def __init__(self, internals: Internals, ranks: Ranks, options: Options, flag: StopFlag) -> None:
        self._internals, self._trainer, self._ranks, self._options = internals, internals.trainer, ranks, options
        self._differences: list[str] = []
        observer = Observer(self._differences.append, flag.is_set, shows_progress=ranks.is_first)
        self._train, self._validation = (Feed(loop, observer) for loop in loop_data(internals))
        self._seed = torch.initial_seed()
        self._optimizer_settings: list[dict[str, Any]] = []
        self._skippable: left_out.Fingerprints = {}
        self._changed_skippable = False
        self._attributes: ModuleAttributes | None = None
        self.buckets = BucketOrder(None)

    def close(self) -> None:
        for part in (self.buckets, self._train, self._validation):
            part.close()

    def expect_resume(self, expected: bool) -> None:
        self._train.set_dormant(expected and not self._internals.finders())

    def note_start(self, checkpoint: dict[str, Any], where: str) -> None:
        """The model is on its device and in its precision, and has the checkpoint's weights if there is one."""
        module, options, saved = self._trainer.lightning_module, self._options, checkpoint.get(KEY)
        self.buckets = BucketOrder(self._trainer.strategy.model)
        self._optimizer_settings = [
            {name: value for name, value in optimizer.defaults.items() if isinstance(value, float)}
            for optimizer in self._trainer.optimizers
        ]
        if saved is not None:
            left_out.verify(module, saved["left_out"], where)
        self._skippable = left_out.choose(module, options.skip_parameters, options.skip_frozen)
        if saved is not None and saved["is_own"]:
            # What came from the checkpoint is not something that the script loads by itself.
            self._skippable = {name: mark for name, mark in self._skippable.items() if name in saved["left_out"]}

    def attributes(self) -> ModuleAttributes:
        """First called once the start hooks have run: what they set up, they set up again in every attempt."""
        if self._attributes is None:
            bare = self._internals.lightning().LightningModule()
            self._attributes = ModuleAttributes(self._trainer.lightning_module, bare)
        return self._attributes

    def take_down(self, stage: Stage) -> dict[str, Any]:
        """A Lightning checkpoint whose tensors are the live ones. All ranks call this; the first gets all of it."""
        trainer, module = self._trainer, self._trainer.lightning_module
        randomness = rank_state.Randomness(trainer)
        state = {
            "random": randomness.capture(),
            "train": self._train.state(in_use=stage != "finished"),
            "validation": self._validation.state(in_use=False),
            "loops": loop_state(self._internals),
            "module": rank_state.module_state(trainer),
            "attributes": self.attributes().capture(),
            "should_stop": trainer.should_stop,
        }
        if state["train"] and not rank_state.can_pack(state["train"].get("ahead")):
            state["train"] |= {"ahead": [], "lost_a_batch": True}
        packed = self._ranks.gather(rank_state.pack(state))
        checkpoint = self._internals.dump_checkpoint()
        skipped = left_out.leave_out(checkpoint["state_dict"], self._skippable)
        if len(skipped) < len(self._skippable) and not self._changed_skippable and self._ranks.is_first:
            self._changed_skippable = True
            changed = next(name for name in self._skippable if name not in skipped)
            logger.warning("Some parameters that were to be skipped change in training, so they are saved: %s", changed)
        # With manual optimisation only the script knows whether it still needs its gradients.
        manual = stage != "finished" and not module.automatic_optimization
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "stage": stage,
            "ranks": packed,
            "left_out": skipped,
            "gradients": {name: value.grad for name, value in module.named_parameters() if manual},
            "bucket_order": list(self.buckets.order),
            "batches_done": self._internals.batches_done,
            "epoch_length": trainer.num_training_batches,
            "seed": self._seed,
            "optimizer_settings": self._optimizer_settings,
        }
        randomness.restore(state["random"])  # A hook that ran for the checkpoint may have drawn from them.
        return checkpoint

    def rank_state(self, checkpoint: dict[str, Any], where: str, *, trusted: bool) -> dict[str, Any] | None:
        """This rank's part of a checkpoint, or None if it has none that can be loaded."""
        if KEY not in checkpoint:
            return None
        check_version(checkpoint, where)
        packed, device = checkpoint[KEY]["ranks"], self._trainer.strategy.root_device
        try:
            return rank_state.unpack(packed[self._ranks.rank % len(packed)], trusted=trusted, device=device)
        except pickle.UnpicklingError:
            logger.warning("To resume exactly from %s, which holds objects of yours, pass weights_only=False.", where)
            return None

    def take_up(self, checkpoint: dict[str, Any], state: dict[str, Any]) -> Stage:
        """Lightning has restored its own part. Put back the rest, and return the stage from which to go on."""
        internals, saved = self._internals, checkpoint[KEY]
        stage: Stage = saved["stage"]
        internals.forget_restart()
        if stage != "finished":
            self._train.build(state["train"])
            self._validation.build(state["validation"])
            self._run_start_hooks(checkpoint)
            stage = self._fit_to_new_shape(saved, state["train"])
            self.buckets.rehearse(saved["bucket_order"])
            feeds = ((self._validation, state["validation"]), (self._train, state["train"]))
            for feed, position in feeds:
                feed.load(position)
            for feed, position in feeds:
                feed.restore_generators(position)
        rank_state.load_module_state(self._trainer, state["module"])
        self.attributes().restore(state["attributes"], self._differences.append)
        load_loop_state(internals, state["loops"])
        self._trainer.should_stop = state["should_stop"]
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if (gradient := saved["gradients"].get(name)) is not None:
                parameter.grad = shards.like(gradient, parameter).to(parameter.device)
        if self._ranks.rank < len(saved["ranks"]):
            rank_state.Randomness(self._trainer).restore(state["random"])
        self._compare_script(saved, state)
        return stage

    def differences(self) -> list[str]:
        """What could not be put back on any rank, each once. All ranks call this; the first gets the list."""
        return list(dict.fromkeys(text for texts in self._ranks.gather(self._differences) for text in texts))

    def _run_start_hooks(self, checkpoint: dict[str, Any]) -> None:
        """They set up much that no checkpoint holds. What they do to the rest has been done before, and is undone."""
        trainer, module = self._trainer, self._trainer.lightning_module
        weights = {}
        if _has_own_start_hooks(trainer):
            skipped = checkpoint[KEY]["left_out"]
            weights = snapshot({name: value for name, value in module.state_dict().items() if name not in skipped})
        self._internals.start_training()
        self._internals.start_epoch_again()
        if weights:
            module.load_state_dict(weights, strict=False)
        for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=False):
            for group, values in zip(optimizer.param_groups, saved["param_groups"], strict=False):
                group.update({name: value for name, value in values.items() if isinstance(value, float | tuple)})
        for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(saved)
        self._internals.restore_callbacks_and_datamodule(checkpoint)

    def _fit_to_new_shape(self, saved: dict[str, Any], train: dict[str, Any]) -> Stage:
        """With other ranks or another length, go on from the same fraction of the epoch."""
        done, old_length, new_length = saved["batches_done"], saved["epoch_length"], self._trainer.num_training_batches
        old_size, new_size = len(saved["ranks"]), self._ranks.size
        stage: Stage = saved["stage"]
        if (old_size, old_length) == (new_size, new_length):
            return stage
        if old_size != new_size:
            self._differences.append(f"the ranks went from {old_size} to {new_size}, so batches and randomness differ")
            target = done * old_size // new_size
        else:
            self._differences.append(f"an epoch went from {old_length} to {new_length} batches, so they differ")
            target = done if float("inf") in (old_length, new_length) else done * new_length // old_length
        if self._internals.is_epoch_trained_at(done, old_length):
            target = done if new_length == float("inf") else new_length
        else:
            target = min(target, new_length - 1)
            target, stage = target - target % self._trainer.accumulate_grad_batches, "before_batch"
        self._internals.move_to_batch(target)
        self._train.rescale(train, done, target, is_over=self._internals.is_epoch_trained)
        return stage

    def _compare_script(self, saved: dict[str, Any], state: dict[str, Any]) -> None:
        if self._ranks.is_first and saved["seed"] != self._seed:
            self._differences.append(
                "the script is not seeded, so what it draws before `fit`, such as a split, differs"
            )
        if saved["optimizer_settings"] != self._optimizer_settings:
            self._differences.append("the script's optimizer settings have changed, and the checkpoint's are used")
        if (state["train"] or {}).get("lost_a_batch"):
            self._differences.append("a batch that had been fetched ahead could not be saved, and is missed")


def _has_own_start_hooks(trainer: Any) -> bool:
    owners = (trainer.lightning_module, *trainer.callbacks)
    hooks = (getattr(owner, name) for owner in owners for name in ("on_train_start", "on_train_epoch_start"))
    return any(not getattr(hook, "__module__", "").startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)
