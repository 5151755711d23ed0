"""The loaders of the training loop, or of the validation loop."""

from contextlib import suppress
from typing import Any

from cumulus.storage.snapshot import snapshot
from cumulus.training.data.loaders import Observer, ReplayedLoader
from cumulus.training.data.randomness import Generators, States
from cumulus.training.data.streams import resumable_loader
from lightning_cumulus.adapter import LoopData


class Feed:
    """Has Lightning iterate resumable stand-ins for a loop's loaders. The script still sees its own."""

    def __init__(self, trainer: Any, loop: LoopData, observer: Observer) -> None:
        self._trainer, self._loop, self._observer, self._dormant = trainer, loop, observer, False
        self._loaders: list[ReplayedLoader] = []
        self._built: tuple[int, States] | None = None
        """The epoch and the generators with which the script's `*_dataloader` hook was last called."""
        self._requested: tuple[int, States] | None = None
        self._built_from: dict[str, Any] | None = None
        """The DataModule's state before that call, which may move it on, as to the next shard."""
        self._requested_from: dict[str, Any] | None = None
        loop.intercept(before_request=self._note_request, substitute=self._substitute)

    def set_dormant(self, dormant: bool) -> None:
        """Whether the iterator that Lightning builds early is one that `load` will replace."""
        if self._dormant and not dormant and self._built is not None:
            self._loop.discard()
        self._dormant = dormant

    def state(self, *, in_use: bool) -> dict[str, Any] | None:
        if self._built is None:
            return None
        return {
            "built": self._built,
            "built_from": self._built_from,
            "loaders": [loader.state(in_use=in_use) for loader in self._loaders],
            **self._loop.state(in_use=in_use),
        }

    def build(self, state: dict[str, Any] | None) -> None:
        """Get the loaders as the interrupted run got them."""
        if state is None:
            return
        epoch, generators = state["built"]
        if earlier := state.get("built_from"):
            self._trainer.datamodule.load_state_dict(earlier)  # The checkpoint's own is loaded again later.
        if earlier or self._built is None or self._built[0] != epoch:
            with Generators().preserved():
                Generators().restore(generators)
                self._loop.build(as_of_epoch=epoch)

    def rescale(self, state: dict[str, Any], done: int, target: int, *, is_over: bool) -> None:
        """Change `state` from `done` batches to `target`, for loaders that are no longer what they were."""
        state["ahead"], state["fetcher"] = [], {"fetched": target, "done": is_over}
        for saved in state["loaders"]:
            if current := saved["pass"]:
                consumed = target if current["consumed"] >= done else current["consumed"] * target // done
                current |= {"consumed": consumed, "exhausted": False, "first_digest": None, "attributes": {}}

    def load(self, state: dict[str, Any] | None) -> None:
        self._dormant = False
        for loader in self._loaders:
            loader.dormant = False
        if state is None:
            return
        if len(state["loaders"]) != len(self._loaders):
            self._observer.differs("the number of loaders has changed, so they start their epoch again")
            state["loaders"] = []
        for loader, saved in zip(self._loaders, state["loaders"], strict=False):
            loader.load(saved)
        self._loop.load(state)

    def restore_generators(self, state: dict[str, Any] | None) -> None:
        for loader, saved in zip(self._loaders, state["loaders"] if state else (), strict=False):
            loader.restore_generators(saved)

    def close(self) -> None:
        for loader in self._loaders:
            loader.let_go()
        self._loaders = []

    def _note_request(self, epoch: int) -> None:
        self._requested, self._requested_from = (epoch, Generators().capture()), None
        if self._trainer.datamodule is not None and self._trainer.reload_dataloaders_every_n_epochs:
            with Generators().preserved(), suppress(Exception):  # It may need the loaders that are yet to be made.
                self._requested_from = snapshot(self._trainer.datamodule.state_dict())

    def _substitute(self, loaders: list[Any]) -> list[ReplayedLoader]:
        # A hook that is called again may return the same loader, with its persistent workers still running.
        known = {(place, id(item.loader)): item for place, item in enumerate(self._loaders)}
        self._loaders = [
            known.pop((place, id(loader))) if (place, id(loader)) in known else resumable_loader(loader, self._observer)
            for place, loader in enumerate(loaders)
        ]
        for dropped in known.values():
            dropped.let_go()
        for loader in self._loaders:
            loader.dormant = self._dormant
        self._built, self._built_from = self._requested, self._requested_from
        return self._loaders
