"""Everything about a fit's progress: taking it down at a step boundary, and taking it up again."""

import logging
import pickle
from collections.abc import Iterable
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from cumulus.process.signals import StopFlag
from cumulus.training.agreement import Ranks
from cumulus.training.data.loaders import Observer
from cumulus.training.data.randomness import has_cudnn_dropout
from cumulus.training.saving import left_out, shards
from cumulus.training.saving.files import FORMAT_VERSION, KEY, check_version
from cumulus.training.state import packing, pruning
from cumulus.training.state.buckets import BucketOrder
from cumulus.training.state.outline import outline
from lightning_cumulus.adapter import Internals, load_loop_state, loop_data, loop_state
from lightning_cumulus.options import Options
from lightning_cumulus.state import optimizers
from lightning_cumulus.state.attributes import Attributes, map_style_dataset
from lightning_cumulus.state.feed import Feed
from lightning_cumulus.state.models import WholeModel
from lightning_cumulus.state.module import load_module_state, module_state, random_state
from lightning_cumulus.state.start_hooks import StartHooks
from lightning_cumulus.state.weights import Weights

Stage = Literal["before_batch", "after_batch", "finished"]
"""After a batch, any validation that is due on it is still to come."""

_MOST_NAMED = 12

logger = logging.getLogger("cumulus")


class Progress:
    def __init__(self, internals: Internals, ranks: Ranks, model: WholeModel, options: Options, flag: StopFlag) -> None:
        self._model = model
        self._internals, self._trainer, self._ranks, self._options = internals, internals.trainer, ranks, options
        self._differences: list[str] = []
        observer = Observer(self._differences.append, flag.is_set, self._with_progress_bar)
        self._train, self._validation = (Feed(self._trainer, loop, observer) for loop in loop_data(internals))
        self._seed = torch.initial_seed()
        self._optimizer_settings: list[dict[str, Any]] = []
        self._skippable: left_out.Fingerprints = {}
        self._changed_skippable = False
        self._attributes: Attributes | None = None
        self._anew: list[str] = []
        self._weights: Weights | None = None
        self.buckets = BucketOrder(None)

    def close(self) -> None:
        for part in (self.buckets, self._train, self._validation):
            part.close()

    def expect_resume(self, expected: bool) -> None:
        self._train.set_dormant(expected and not self._internals.finders())

    def note_differences(self, differences: list[str]) -> None:
        self._differences += differences

    def note_start(self, checkpoint: dict[str, Any], where: str) -> None:
        """The model is on its device and in its precision, and has the checkpoint's weights if there is one."""
        module, options, saved = self._trainer.lightning_module, self._options, checkpoint.get(KEY)
        self.buckets = BucketOrder(self._trainer.strategy.model)
        self._start_hooks = StartHooks(self._internals, between=self.attributes)
        self._optimizer_settings = [
            {name: value for name, value in getattr(optimizer, "defaults", {}).items() if isinstance(value, float)}
            for optimizer in self._trainer.optimizers
        ]
        if saved is not None:
            left_out.verify(module, saved["left_out"], where)
        self._skippable = left_out.choose(module, options.skip_parameters, options.skip_frozen)
        if saved is not None and saved["is_own"]:
            # What came from the checkpoint is not something that the script loads by itself.
            self._skippable = {name: mark for name, mark in self._skippable.items() if name in saved["left_out"]}

    def attributes(self) -> Attributes:
        """First called after `on_train_start`: what that sets up, it sets up again in every attempt."""
        if self._attributes is None:
            self._attributes = Attributes(self._internals)
        return self._attributes

    def take_down(self, stage: Stage) -> dict[str, Any]:
        """A Lightning checkpoint whose tensors are the live ones. All ranks call this; the first gets all of it."""
        randomness = random_state(self._trainer)
        generators = randomness.capture()
        try:
            return self._checkpoint(stage, generators)
        finally:
            randomness.restore(generators)  # A hook that ran for the checkpoint may have drawn from them.

    def _checkpoint(self, stage: Stage, generators: dict[str, Any]) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        # With manual optimisation only the script knows whether it still needs its gradients.
        manual = stage != "finished" and not module.automatic_optimization
        own = {"random": generators, "model": self._model.own_state(with_gradients=manual), **self._own_state(stage)}
        packed = self._ranks.gather(packing.pack(own))
        checkpoint = self._model.dump()
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "stage": stage,
            "ranks": packed,
            "left_out": self._leave_out(checkpoint["state_dict"]),
            "pruned": pruning.capture(module),
            "optimizers": optimizers.describe(trainer),
            "gradients": self._model.gradients() if manual else {},
            "replicas": self._model.replicas,
            "bucket_order": list(self.buckets.order),
            "batches_done": self._internals.batches_done,
            "epoch_length": trainer.num_training_batches,
            "seed": self._seed,
            "optimizer_settings": self._optimizer_settings,
        }
        return checkpoint

    def rank_state(self, checkpoint: dict[str, Any], where: str, *, trusted: bool) -> dict[str, Any] | None:
        """This rank's part of a checkpoint, or None if that cannot be loaded without trust."""
        check_version(checkpoint, where)
        packed, device = checkpoint[KEY]["ranks"], self._trainer.strategy.root_device
        rank = self._model.saved_rank(checkpoint[KEY])
        try:
            return packing.unpack(
                packed[self._ranks.rank % len(packed) if rank is None else rank], trusted=trusted, device=device
            )
        except pickle.UnpicklingError:
            logger.warning("To resume exactly from %s, which holds objects of yours, pass weights_only=False.", where)
            return None

    def prepare(self, checkpoint: dict[str, Any]) -> None:
        """Lightning is about to restore its own part of a checkpoint that `take_up` will be given."""
        saved = checkpoint[KEY]
        pruning.prepare(self._trainer.lightning_module, checkpoint["state_dict"], saved["pruned"])
        self._weights = self._model.prepare(checkpoint)
        if saved["is_own"]:
            shapes = saved["optimizers"]
            self._internals.restore_optimizers_if(lambda: optimizers.can_load(self._trainer, shapes))

    def take_up(self, checkpoint: dict[str, Any], state: dict[str, Any]) -> Stage:
        """Lightning has restored its own part. Put back the rest, and return the stage from which to go on."""
        internals, module, saved = self._internals, self._trainer.lightning_module, checkpoint[KEY]
        stage: Stage = saved["stage"]
        internals.forget_restart()
        if self._weights is not None:
            self._weights.hold()
        pruning.restore(module, saved["pruned"])
        if stage != "finished":
            stage = self._enter_epoch(checkpoint, state)
        elif self._weights is not None and self._weights.lacks_layers:
            internals.call_hook("on_train_start")
        if self._weights is not None:
            self._weights.put_back()
            pruning.restore(module, saved["pruned"])
        if saved["is_own"]:
            optimizers.reshape(self._trainer, saved["optimizers"])
        internals.restore_optimizers(checkpoint)
        load_module_state(self._trainer, state["module"])
        self._anew = self.attributes().restore(state["attributes"])
        load_loop_state(internals, state["loops"])
        self._trainer.should_stop = state["should_stop"]
        for name, parameter in module.named_parameters():
            if (gradient := saved["gradients"].get(name)) is not None:
                parameter.grad = shards.like(gradient, parameter).to(parameter.device)
        if len(saved["ranks"]) == self._ranks.size:
            self._model.load_own_state(state.get("model", {}))
        if self._model.saved_rank(saved) is not None:
            random_state(self._trainer).restore(state["random"])
        self._compare_script(saved, state)
        return stage

    def notices(self) -> list[str]:
        """What could not be put back on any rank. All ranks call this; the first gets the list."""
        differences, anew = (
            list(dict.fromkeys(text for texts in self._ranks.gather(own) for text in texts))
            for own in (self._differences, self._anew)
        )
        notices = [f"This resume is not exact: {'; '.join(differences)}."] if differences else []
        if anew:
            more = f" and {len(anew) - _MOST_NAMED} more" if len(anew) > _MOST_NAMED else ""
            notices.append(
                f"These attributes are not what they were, and start anew: {', '.join(anew[:_MOST_NAMED])}{more}. "
                "If training depends on them, this resume is not exact. Save them in the module's "
                "`on_save_checkpoint`, or in the `state_dict` of a callback or the DataModule."
            )
        return notices

    def _with_progress_bar(self, batches: range) -> Iterable[int]:
        hidden = not (self._ranks.is_first and batches)
        bar: Iterable[int] = tqdm(batches, "Replaying batches that were already seen", disable=hidden)
        return bar

    def _own_state(self, stage: Stage) -> dict[str, Any]:
        """What may differ between ranks."""
        train = self._train.state(in_use=stage != "finished")
        if train and not packing.can_pack(train.get("ahead")):
            train |= {"ahead": [], "lost_a_batch": True}
        return {
            "train": train,
            "validation": self._validation.state(in_use=False),
            "start_hooks": self._start_hooks.drew_from,
            "loops": loop_state(self._internals),
            "module": module_state(self._trainer),
            "attributes": self.attributes().capture(),
            "should_stop": self._trainer.should_stop,
        }

    def _leave_out(self, state_dict: dict[str, Any]) -> left_out.Fingerprints:
        skipped = left_out.leave_out(state_dict, self._skippable)
        if len(skipped) < len(self._skippable) and not self._changed_skippable and self._ranks.is_first:
            self._changed_skippable = True
            changed = next(name for name in self._skippable if name not in skipped)
            logger.warning("Some parameters that were to be skipped change in training, so they are saved: %s", changed)
        return skipped

    def _enter_epoch(self, checkpoint: dict[str, Any], state: dict[str, Any]) -> Stage:
        feeds = ((self._validation, state["validation"]), (self._train, state["train"]))
        for feed, position in reversed(feeds):
            feed.build(position)
        datasets = self._datasets_in_older_workers()
        self._start_hooks.run_again(checkpoint, state["start_hooks"])
        if datasets != self._datasets_in_older_workers():
            self._differences.append("a start hook changes a dataset, which workers that were running had not seen")
        stage = self._fit_to_new_shape(checkpoint[KEY], state["train"])
        self.buckets.rehearse(checkpoint[KEY]["bucket_order"])
        for feed, position in feeds:
            feed.load(position)
        for feed, position in feeds:
            feed.restore_generators(position)
        return stage

    def _datasets_in_older_workers(self) -> list[int]:
        """Outlines of those whose workers started before this epoch's hooks, as Lightning's first ones do."""
        return [
            outline(map_style_dataset(loader))
            for loader in self._internals.train_loaders()
            if getattr(loader, "num_workers", 0)
            and (getattr(loader, "persistent_workers", False) or not self._trainer.current_epoch)
        ]

    def _fit_to_new_shape(self, saved: dict[str, Any], train: dict[str, Any]) -> Stage:
        """With other ranks or another length, go on from the same fraction of the epoch."""
        done, old_length, new_length = saved["batches_done"], saved["epoch_length"], self._trainer.num_training_batches
        old_size, new_size = len(saved["ranks"]), self._ranks.size
        stage: Stage = saved["stage"]
        old_replicas, new_replicas = saved.get("replicas", old_size), self._model.replicas
        if (old_size, old_replicas, old_length) == (new_size, new_replicas, new_length):
            return stage
        if (old_size, old_replicas) != (new_size, new_replicas):
            change = f"went from {old_size} to {new_size}" if old_size != new_size else "are on another mesh"
            self._differences.append(f"the ranks {change}, so batches and randomness differ")
            target = done * old_replicas // new_replicas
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
        module, device = self._trainer.lightning_module, self._trainer.strategy.root_device
        if saved["stage"] != "finished" and has_cudnn_dropout(module, device):
            self._differences.append("cuDNN's dropout in a recurrent layer cannot be saved, so its masks differ")
        if (state["train"] or {}).get("lost_a_batch"):
            self._differences.append("a batch that had been fetched ahead could not be saved, and is missed")
