"""The inside of one trainer."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

from cumulus.process.patches import patched
from lightning_cumulus.adapter.entry import hearing_hooks, package_of


class Internals:
    """One trainer during one fit. What is changed here is changed back when `undo` closes."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self.trainer, self.undo = trainer, undo
        self._package = package_of(trainer)
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def lightning(self, module: str = "") -> Any:
        """A module of the package that the trainer comes from."""
        return importlib.import_module(f"{self._package}.{module}".rstrip("."))

    def patch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self.undo.enter_context(patched(owner, name, replacement))

    def before(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        def replacement(original: Callable[..., Any], *arguments: Any) -> Any:
            action()
            return original(*arguments)

        self.patch(owner, name, replacement)

    # Start-up, in the order in which Lightning gets to it.

    def once_callbacks_are_known(self, action: Callable[[], None]) -> None:
        def attach(original: Callable[[], None]) -> None:
            original()
            action()

        self.patch(self.trainer._callback_connector, "_attach_model_callbacks", attach)

    def add_callback(self, callback: Any) -> None:
        self.trainer.callbacks = self.trainer._callback_connector._reorder_callbacks(
            [*self.trainer.callbacks, callback]
        )

    def finders(self) -> list[Any]:
        """Callbacks that run trial loops of their own."""
        callbacks = self.lightning("callbacks")
        kinds = (callbacks.BatchSizeFinder, callbacks.LearningRateFinder)
        return [callback for callback in self.trainer.callbacks if isinstance(callback, kinds)]

    def is_trial(self) -> bool:
        """A Tuner's fit, or a `fast_dev_run`."""
        return bool(self.trainer.fast_dev_run) or any(finder._early_exit for finder in self.finders())

    def disable_signal_handling(self) -> None:
        """Lightning's handler starts a collective at whatever point it interrupts, which hangs the other ranks."""
        self.patch(self.trainer._signal_connector, "register_signal_handlers", lambda _: None)
        self.patch(self._epoch, "_broadcast_sigterm_tensor", lambda _: None)

    def requeue_signal(self) -> Any:
        """On one device the strategy has no cluster environment, and only the connector knows it."""
        return getattr(self.trainer._accelerator_connector.cluster_environment, "requeue_signal", None)

    def has_hpc_checkpoint(self) -> bool:
        return self.trainer._checkpoint_connector._hpc_resume_path is not None

    def once_ranks_have_met(self, action: Callable[[], None]) -> None:
        """The process group exists, and no logger has made its run yet."""
        self.before(self.trainer._data_connector, "prepare_data", action)

    def choose_checkpoint(self, choose: Callable[[Any, Callable[[], dict[str, Any]]], tuple[Any, Any]]) -> None:
        """`choose` gets Lightning's own path and a function that loads it, and returns a path and its content."""
        connector, pending = self.trainer._checkpoint_connector, [True]

        def resume_start(original: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
            def load() -> dict[str, Any]:
                original(path, weights_only=weights_only)
                return dict(connector._loaded_checkpoint)

            if pending and pending.pop():
                connector._ckpt_path, connector._loaded_checkpoint = choose(path, load)
            else:  # A finder restores the state from before its trials.
                load()

        self.patch(connector, "resume_start", resume_start)

    def restore_after_finders(self, path: str, checkpoint: dict[str, Any]) -> None:
        """Their trials would otherwise start from the checkpoint, and then discard it."""
        connector = self.trainer._checkpoint_connector

        def restore(original: Callable[[], None]) -> None:
            if not connector._loaded_checkpoint:
                connector._ckpt_path, connector._loaded_checkpoint = path, dict(checkpoint)
                connector.restore_model()
                connector.restore_datamodule()
                connector.restore_callbacks()
            original()

        self.patch(connector, "restore_training_state", restore)

    def watch_weights(self, *, load: Callable[..., None], loaded: Callable[[], None]) -> None:
        """`load` stands in for the loading of the state dict. `loaded` runs ahead of `on_fit_start`, unless the
        strategy loads only after that."""
        self.patch(self.trainer.strategy, "load_model_state_dict", load)
        self.before(self.trainer.strategy, "setup", loaded)

    def widen_weights(self) -> None:
        """Lightning converts the module only after loading, which rounds saved doubles to single precision."""
        if self.trainer.precision == "64-true":
            self.trainer.precision_plugin.convert_module(self.trainer.lightning_module)

    def restore_optimizers_if(self, can_load: Callable[[], bool]) -> None:
        """If not, the caller sees to it with `restore_optimizers`."""
        connector = self.trainer._checkpoint_connector
        self.patch(connector, "restore_optimizers_and_schedulers", lambda original: can_load() and original())

    def replace_training(
        self, train: Callable[[Callable[[], None]], None], *, sanity_check: Callable[[], bool]
    ) -> None:
        """`train` gets Lightning's own loop, and may call it. Finders get that loop as it is."""
        started: list[bool] = []

        def run(original: Callable[[], None]) -> None:
            return train(original) if started and started.pop() else original()

        def check(original: Callable[[], None]) -> None:
            started.append(True)
            if sanity_check():
                original()

        self.patch(self.trainer, "_run_sanity_check", check)
        self.patch(self._fit, "run", run)

    # The training loop.

    def watch_batches(self, *, before: Callable[[], None], after: Callable[[], None]) -> None:
        """`before` runs ahead of a batch's fetch. `after` runs when it is over, ahead of any validation."""
        self.before(self._epoch, "advance", before)
        self.before(self._epoch, "on_advance_end", after)

    def watch_starts(self, *, training: Callable[[], None], epoch: Callable[[], None]) -> None:
        """They run just ahead of the `on_train_start` and the `on_train_epoch_start` hooks."""
        self.before(self._fit, "on_run_start", training)
        self.before(self._fit.epoch_progress, "increment_ready", epoch)

    def watch_hooks(self, listener: Callable[..., None]) -> None:
        """`listener` gets each hook's name and arguments, except while a finder has set the callbacks aside."""
        callbacks = self.trainer.callbacks

        def hear(name: str, *arguments: Any) -> None:
            if self.trainer.callbacks is callbacks:
                listener(name, *arguments)

        self.undo.enter_context(hearing_hooks(self.lightning("trainer.call"), self.trainer, hear))

    def watch_metrics(self, receive: Callable[[dict[str, Any], int], None]) -> None:
        """`receive` gets what a logger would, with or without one."""

        def log_metrics(original: Callable[..., None], metrics: dict[str, Any], step: int | None = None) -> None:
            if metrics:
                receive(metrics, self._epoch._batches_that_stepped if step is None else step)
            original(metrics, step)

        self.patch(self.trainer._logger_connector, "log_metrics", log_metrics)

    @property
    def batches_done(self) -> int:
        """In this epoch."""
        return int(self._epoch.batch_progress.current.ready)

    @property
    def is_epoch_trained(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    def is_epoch_trained_at(self, batches_done: int, length: float) -> bool:
        return batches_done >= length or bool(self._epoch.batch_progress.is_last_batch)

    @property
    def is_accumulating(self) -> bool:
        if self.has_engine:  # It counts on across epochs, where Lightning starts again with each.
            engine = self.trainer.strategy.model
            return bool(engine.micro_steps % engine.gradient_accumulation_steps())
        return bool(self._epoch._should_accumulate())

    @property
    def has_engine(self) -> bool:
        """Whether DeepSpeed's engine has the gradients."""
        return bool(self.trainer.strategy.handles_gradient_accumulation)

    @property
    def is_restarting(self) -> bool:
        """Lightning is still finding its way into a `ckpt_path`, and its counters are not settled."""
        return bool(self._epoch.restarting)

    def will_validate(self) -> bool:
        return bool(self._epoch._should_check_val_fx(self._fit._data_fetcher))

    def may_leave_training(self) -> bool:
        """Whether a validation or the end of the epoch may follow this batch. All ranks say the same."""
        return self.trainer._val_check_time_interval is not None or self.is_epoch_trained or self.will_validate()

    def move_to_batch(self, count: int) -> None:
        progress = self._epoch.batch_progress
        progress.current.increment_by(count - progress.current.ready)
        progress.is_last_batch |= count >= self.trainer.num_training_batches

    def dump_checkpoint(self) -> dict[str, Any]:
        return dict(self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False))

    def forget_restart(self) -> None:
        """Lightning's own way into the middle of an epoch loses a validation, a scheduler step or the next epoch."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()
        self._fit._combined_loader_states_to_load = []

    def start_training(self) -> None:
        self._fit.reset()
        self._fit.on_run_start()

    def start_epoch_again(self) -> None:
        for loader in self._fit._combined_loader.flattened:
            self.lightning("loops.fit_loop")._set_sampler_epoch(loader, self._fit.epoch_progress.current.processed)
        self.call_hook("on_train_epoch_start")

    def continue_training(self, *, after_batch: bool) -> None:
        """The rest of `_FitLoop.run`, from the middle of an epoch."""
        fit, epoch = self._fit, self._epoch
        with suppress(StopIteration):
            if after_batch:
                epoch.on_advance_end(fit._data_fetcher)
            while not epoch.done:
                epoch.advance(fit._data_fetcher)
                epoch.on_advance_end(fit._data_fetcher)
        with suppress(StopIteration):
            fit.on_advance_end()
            fit.on_iteration_done()
            while not fit.done:
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
        fit.on_run_end()

    def restore_callbacks_and_datamodule(self, checkpoint: dict[str, Any]) -> None:
        connector = self.trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        self.lightning("trainer.call")._call_callbacks_load_state_dict(self.trainer, checkpoint)
        connector.restore_datamodule()
        connector._loaded_checkpoint = {}

    def restore_optimizers(self, checkpoint: dict[str, Any]) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()  # Or the GPU would hold the old state and the new at once.
        self.trainer.strategy.load_optimizer_state_dict(checkpoint)
        for config, saved in zip(self.trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(saved)

    def abandon(self) -> None:
        """End the fit as Lightning does after an exception, but without telling callbacks of a failure."""
        self._fit.teardown()
        self.trainer._teardown()
        self.trainer.state.status = self.lightning("trainer.states").TrainerStatus.INTERRUPTED
        self.trainer.state.stage = None

    def call_hook(self, name: str) -> None:
        call = self.lightning("trainer.call")
        call._call_callback_hooks(self.trainer, name)
        call._call_lightning_module_hook(self.trainer, name)

    # What the script has given the trainer.

    def model_checkpoints(self) -> list[Any]:
        kind = self.lightning("callbacks").ModelCheckpoint
        return [callback for callback in self.trainer.callbacks if isinstance(callback, kind)]

    def train_loaders(self) -> list[Any]:
        combined = self._fit._combined_loader
        return [] if combined is None else list(combined.flattened)

    def lottery_tickets(self) -> list[tuple[Any, Any]]:
        """Each weight that `ModelPruning` resets after pruning, and the copy that it resets it to."""
        pairs = []
        for callback in self.trainer.callbacks:
            if isinstance(callback, self.lightning("callbacks").ModelPruning):
                for layer in (callback._original_layers or {}).values():
                    for index, name in layer["names"]:
                        part = callback._parameters_to_prune[index][0]
                        pairs.append((getattr(part, f"{name}_orig", getattr(part, name)), getattr(layer["data"], name)))
        return pairs

    def allow_saving_config_again(self) -> None:
        """LightningCLI would refuse to start, on finding the copy of its settings that the last attempt left."""
        kind = getattr(sys.modules.get(f"{self._package}.cli"), "SaveConfigCallback", ())
        for callback in self.trainer.callbacks:
            if isinstance(callback, kind):
                vars(callback)["overwrite"] = True

    def given_ckpt_path(self) -> Any:
        """What the script assigned to `trainer.ckpt_path`."""
        return self.trainer.ckpt_path if self.trainer._checkpoint_connector._user_managed else None

    def given_loaders(self) -> list[Any]:
        """The train loaders that were passed to `fit` directly."""
        source = self._fit._data_source
        return [] if source.is_module() else self.flattened(source.instance)

    def flattened(self, loaders: Any) -> list[Any]:
        if loaders is None:
            return []
        combined = self.lightning("utilities").CombinedLoader
        return list((loaders if isinstance(loaders, combined) else combined(loaders)).flattened)

    # Launchers and loggers.

    def saves_fsdp_shards(self) -> bool:
        return bool(self.trainer.strategy._state_dict_type == "sharded")

    def collective_timeout(self) -> timedelta | None:
        return getattr(self.trainer.strategy, "_timeout", None)

    def spawns_ranks(self) -> bool:
        """Whether the ranks are children of a process that does not train."""
        return isinstance(
            self.trainer.strategy.launcher, self.lightning("strategies.launchers")._MultiProcessingLauncher
        )

    def release_started_ranks(self) -> list[Any]:
        """The processes that this rank started. Lightning would kill this one on seeing them exit with 75."""
        if self.spawns_ranks():
            return []
        watched = getattr(self.trainer.strategy.launcher, "procs", [])
        started = list(watched)
        watched.clear()
        return started

    def mlflow_loggers(self) -> list[Any]:
        kind = self.lightning("loggers").MLFlowLogger
        return [logger for logger in self.trainer.loggers if isinstance(logger, kind)]

    @staticmethod
    def point_logger_at(logger: Any, run_id: str | None) -> None:
        logger._run_id, logger._initialized = run_id, False
