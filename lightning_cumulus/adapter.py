"""Every use of Lightning's private names. It serves `lightning.pytorch` and `pytorch_lightning` alike."""

import importlib
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import partial, wraps
from typing import Any

from cumulus.errors import CumulusError

SUPPORTED_SERIES = "2.6"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_METRIC_FIELDS = ("has_reset", "_forward_cache", "_update_count", "_computed")
_LOGGER_FIELDS = ("_progress_bar_metrics", "_logged_metrics", "_callback_metrics", "_current_fx", "_first_loop_iter")
_MODEL_CHECKPOINT_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def check_version(version: str) -> None:
    if not re.match(rf"{re.escape(SUPPORTED_SERIES)}\.", version):
        raise CumulusError(
            f"Lightning {version} is not supported: exact resume depends on the inner workings of its loops, and "
            f"this release knows those of {SUPPORTED_SERIES}. Install 'lightning=={SUPPORTED_SERIES}.*'."
        )


def intercept_fits(around: Callable[..., Any]) -> None:
    """Have `around(launch, trainer, function, *arguments)` stand in for `launch(trainer, function, *arguments)`.

    No hook runs early enough to guard the start of the ranks, or in the parent of spawned ones.
    """
    for name in _PACKAGES:
        call: Any = sys.modules.get(f"{name}.trainer.call")
        launch = getattr(call, "_call_and_handle_interrupt", None)
        if launch is not None and not (isinstance(launch, partial) and launch.func is around):
            call._call_and_handle_interrupt = partial(around, launch)


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original as its first argument."""
    original, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wraps(original)(partial(replacement, original)))
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


class Internals:
    """One trainer during one fit. What is changed here is changed back when `undo` closes."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self.trainer, self._undo = trainer, undo
        self._package = next(
            name for kind in type(trainer).__mro__ for name in _PACKAGES if kind.__module__.startswith(f"{name}.")
        )
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def lightning(self, module: str = "") -> Any:
        """A module of the package that the trainer comes from."""
        return importlib.import_module(f"{self._package}.{module}".rstrip("."))

    def patch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._undo.enter_context(patched(owner, name, replacement))

    def _before(self, owner: Any, name: str, action: Callable[[], None]) -> None:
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

    def once_ranks_have_met(self, action: Callable[[], None]) -> None:
        """The process group exists, and no logger has made its run yet."""
        self._before(self.trainer._data_connector, "prepare_data", action)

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
        self._before(self._epoch, "advance", before)
        self._before(self._epoch, "on_advance_end", after)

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
        return bool(self._epoch._should_accumulate())

    @property
    def is_restarting(self) -> bool:
        """Lightning is still finding its way into a `ckpt_path`, and its counters are not settled."""
        return bool(self._epoch.restarting)

    def will_validate(self) -> bool:
        return bool(self._epoch._should_check_val_fx(self._fit._data_fetcher))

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
        self._call_hook("on_train_epoch_start")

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

    def abandon(self) -> None:
        """End the fit as Lightning does after an exception, but without telling callbacks of a failure."""
        self._fit.teardown()
        self.trainer._teardown()
        self.trainer.state.status = self.lightning("trainer.states").TrainerStatus.INTERRUPTED
        self.trainer.state.stage = None

    def _call_hook(self, name: str) -> None:
        call = self.lightning("trainer.call")
        call._call_callback_hooks(self.trainer, name)
        call._call_lightning_module_hook(self.trainer, name)

    # What Lightning's checkpoint leaves out.

    def loop_state(self) -> dict[str, Any]:
        connector = self.trainer._logger_connector
        return {
            "results": {key: _describe_result(result) for key, result in self._epoch._results.items()},
            "logger": {name: getattr(connector, name) for name in _LOGGER_FIELDS},
            "model_checkpoints": {
                callback.state_key: {name: getattr(callback, name) for name in _MODEL_CHECKPOINT_FIELDS}
                for callback in self.model_checkpoints()
            },
            "restarting": self._fit._restarting,
            "has_validated": self._epoch.val_loop._has_run,
        }

    def load_loop_state(self, state: dict[str, Any]) -> None:
        self._epoch._results.clear()
        for key, result in state["results"].items():
            self._epoch._results[key] = self._rebuild_result(result)
        vars(self.trainer._logger_connector).update(state["logger"])
        for callback in self.model_checkpoints():
            vars(callback).update(state["model_checkpoints"].get(callback.state_key, {}))
        self._fit._restarting, self._epoch.val_loop._has_run = state["restarting"], state["has_validated"]

    def model_checkpoints(self) -> list[Any]:
        kind = self.lightning("callbacks").ModelCheckpoint
        return [callback for callback in self.trainer.callbacks if isinstance(callback, kind)]

    def _rebuild_result(self, saved: dict[str, Any]) -> Any:
        module, results = self.trainer.lightning_module, self.lightning("trainer.connectors.logger_connector.result")
        meta = results._Metadata(**saved["meta"])
        meta.sync = results._Sync(fn=self.trainer.strategy.reduce, **saved["sync"])
        result = results._ResultMetric(meta, saved["is_tensor"]).to(module.device)
        vars(result).update(saved["values"])
        if not saved["is_tensor"]:
            result.value = module.get_submodule(meta.metric_attribute)
        return result

    def given_ckpt_path(self) -> Any:
        """What the script assigned to `trainer.ckpt_path`."""
        return self.trainer.ckpt_path if self.trainer._checkpoint_connector._user_managed else None

    def given_loaders(self) -> list[Any]:
        """The train loaders that were passed to `fit` directly."""
        source = self._fit._data_source
        if source.is_module() or source.instance is None:
            return []
        combined = self.lightning("utilities").CombinedLoader
        loaders = source.instance if isinstance(source.instance, combined) else combined(source.instance)
        return list(loaders.flattened)

    def loop_data(self) -> tuple["LoopData", "LoopData"]:
        """Of training, and of validation."""
        return LoopData(self, self._fit, self._undo), LoopData(self, self._epoch.val_loop, self._undo)

    # Launchers and loggers.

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


def _describe_result(result: Any) -> dict[str, Any]:
    meta = {item.name: getattr(result.meta, item.name) for item in fields(result.meta) if item.name != "_sync"}
    sync, names = result.meta.sync, (*_METRIC_FIELDS, *result._defaults)
    return {
        "meta": {**meta, "reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "values": {name: getattr(result, name) for name in names},
    }


class LoopData:
    """The loaders of the training or the validation loop, and the fetcher that draws from them."""

    def __init__(self, internals: Internals, loop: Any, undo: ExitStack) -> None:
        self._internals, self._loop, self._undo = internals, loop, undo
        self._trainer = internals.trainer
        self._is_training = loop is self._trainer.fit_loop
        self._reload_field = "_last_train_dl_reload_epoch" if self._is_training else "_last_val_dl_reload_epoch"
        self._substituted: list[Any] | None = None

    def intercept(self, *, before_request: Callable[[int], None], substitute: Callable[[list[Any]], list[Any]]) -> None:
        """Whenever Lightning gets new loaders from the script, it iterates what `substitute` makes of them."""
        modes = self._internals.lightning("utilities.combined_loader")._SUPPORTED_MODES

        def adopt() -> None:
            combined = self._loop._combined_loader
            if combined is None or combined.flattened is self._substituted:
                return
            self._substituted, stand_ins = combined.flattened, substitute(combined.flattened)

            def iterate(this: Any) -> Any:
                this._iterator = iter(modes[this._mode]["iterator"](stand_ins, this._limits))
                return this

            # `iter` looks on the class, and the object may be the script's own, so it cannot be replaced.
            kind = getattr(type(combined), "original", type(combined))
            combined.__class__ = type(kind.__name__, (kind,), {"__iter__": iterate, "original": kind})
            self._undo.callback(_restore_class, weakref.ref(combined), kind)

        def setup_data(original: Callable[[], None]) -> None:
            if self._loop._combined_loader is None or self._trainer.reload_dataloaders_every_n_epochs:
                before_request(self._trainer.current_epoch)
            original()
            adopt()

        self._internals.patch(self._loop, "setup_data", setup_data)
        if self._is_training:  # It builds its first iterator inside `setup_data`, just after this call.
            self._internals._before(self._loop, "_load_combined_loader_states", adopt)

    def discard(self) -> None:
        """Have Lightning ask the script for its loaders again."""
        self._loop._combined_loader = None

    def build(self, *, as_of_epoch: int, again: bool) -> None:
        if not again:
            return
        progress, stage = self._trainer.fit_loop.epoch_progress.current, self._trainer.state.stage
        epoch, progress.completed, self._loop._combined_loader = progress.completed, as_of_epoch, None
        self._trainer.validating = not self._is_training
        self._loop.setup_data()
        progress.completed, self._trainer.state.stage = epoch, stage

    def state(self, *, in_use: bool) -> dict[str, Any]:
        state = {"reloaded_at": getattr(self._loop, self._reload_field), "fetcher": None}
        if not self._is_training:
            state["seen"] = dict(self._loop._seen_batches_per_dataloader)
        if in_use:
            fetcher = self._loop._data_fetcher
            mode = fetcher.combined_loader._iterator
            state["fetcher"] = {"fetched": fetcher.fetched, "done": fetcher.done}
            # Without a length, Lightning stays one batch ahead, to know the last one when it comes.
            state["ahead"] = list(getattr(fetcher, "batches", ()))
            state["mode"] = {name: value for name, value in vars(mode).items() if name in ("_idx", "_consumed")}
        return state

    def load(self, state: dict[str, Any]) -> None:
        setattr(self._loop, self._reload_field, state["reloaded_at"])
        if not self._is_training:
            self._loop._seen_batches_per_dataloader.update(state["seen"])
        if state["fetcher"] is None:
            return
        fetcher, epoch_loop = self._loop._data_fetcher, self._loop.epoch_loop
        fetcher.iterator = iter(fetcher.combined_loader)
        fetcher.reset()
        vars(fetcher).update(state["fetcher"])
        vars(fetcher.combined_loader._iterator).update(state["mode"])
        fetcher._start_profiler, fetcher._stop_profiler = epoch_loop._on_before_fetch, epoch_loop._on_after_fetch
        if hasattr(fetcher, "batches"):
            fetcher.batches = list(state["ahead"])
            if fetcher.length is None and not fetcher.batches:
                with suppress(StopIteration):
                    fetcher.batches.append(next(fetcher))


def _restore_class(reference: "weakref.ref[Any]", kind: type) -> None:
    if (combined := reference()) is not None:
        combined.__class__ = kind
