"""How a loop gets its loaders and draws from them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_cumulus.adapter.internals import Internals


class LoopData:
    """The loaders of the training or the validation loop, and the fetcher that draws from them."""

    def __init__(self, internals: Internals, loop: Any) -> None:
        self._internals, self._loop = internals, loop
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
            self._substituted = combined.flattened
            # Not in the class below, which only the garbage collector frees. Workers that it ends take 5 s each.
            combined.cumulus_stand_ins = substitute(combined.flattened)

            def iterate(this: Any) -> Any:
                this._iterator = iter(modes[this._mode]["iterator"](this.cumulus_stand_ins, this._limits))
                return this

            # `iter` looks on the class, and the object may be the script's own, so it cannot be replaced.
            kind = getattr(type(combined), "original", type(combined))
            combined.__class__ = type(kind.__name__, (kind,), {"__iter__": iterate, "original": kind})
            self._internals.undo.callback(_restore_class, weakref.ref(combined), kind)

        def setup_data(original: Callable[[], None]) -> None:
            if self._loop._combined_loader is None or self._trainer.reload_dataloaders_every_n_epochs:
                before_request(self._trainer.current_epoch)
            original()
            adopt()

        self._internals.patch(self._loop, "setup_data", setup_data)
        if self._is_training:  # It builds its first iterator inside `setup_data`, just after this call.
            self._internals.before(self._loop, "_load_combined_loader_states", adopt)

    def discard(self) -> None:
        """Have Lightning ask the script for its loaders again."""
        self._loop._combined_loader = None

    def build(self, *, as_of_epoch: int) -> None:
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


def loop_data(internals: Internals) -> tuple[LoopData, LoopData]:
    """Of training, and of validation."""
    fit = internals.trainer.fit_loop
    return LoopData(internals, fit), LoopData(internals, fit.epoch_loop.val_loop)


def _restore_class(reference: "weakref.ref[Any]", kind: type) -> None:
    if (combined := reference()) is not None:
        combined.__class__ = kind
        vars(combined).pop("cumulus_stand_ins", None)
