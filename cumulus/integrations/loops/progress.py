"""Everything about a hand-written loop's progress: taking it down between two batches, and taking it up again."""

import copy
from typing import Any

from torch.utils._pytree import tree_leaves

from cumulus.errors import CumulusError
from cumulus.integrations.loops.frames import ScriptFrames
from cumulus.integrations.loops.parts import Parts
from cumulus.storage.checkpoints import Checkpoint
from cumulus.storage.files import check_format
from cumulus.training.agreement import Ranks
from cumulus.training.data.batches import ResumableBatches
from cumulus.training.data.randomness import RandomState, has_cudnn_dropout
from cumulus.training.saving.each_rank import read_rank
from cumulus.training.saving.own_shards import has_shards
from cumulus.training.state import packing
from cumulus.training.state.buckets import BucketOrder
from cumulus.training.state.tensors import tensors_outline
from cumulus.training.state.variables import Variables

FORMAT_VERSION = 1


class LoopProgress:
    def __init__(self, loader: Any, parts: Parts, frames: ScriptFrames, ranks: Ranks) -> None:
        self._parts, self._frames, self._ranks = parts, frames, ranks
        self.differences: list[str] = []
        self.batches = ResumableBatches(loader, self.differences.append)
        self._random, self._variables = RandomState(parts.device), Variables(text=True)
        self._buckets = [BucketOrder(model) for model in parts.data_parallel]
        self._at_epoch_start = self._random.capture()
        self._states: list[Any] = []
        self._own: dict[str, Any] = {}
        self._counters: dict[tuple[str, str], int] = {}
        self.note_variables()
        with frames.namespaces() as namespaces:
            self._other_models = parts.outlines_of_others(namespaces)

    def note_variables(self) -> None:
        with self._frames.namespaces() as namespaces:
            self._variables.note(namespaces)

    def epoch_starts(self) -> None:
        self._at_epoch_start = self._random.capture()

    def settle(self) -> None:
        for buckets in self._buckets:
            buckets.settle()

    def close(self) -> None:
        self.batches.close()
        for buckets in self._buckets:
            buckets.close()

    def take_down(self, *, in_use: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's file and the metadata. All ranks call this. What equals the first rank's is left to that."""
        drawn, states = self._random.capture(), dict(enumerate(self._parts.capture()))
        is_sharded = any(map(has_shards, states.values()))
        if self._ranks.size > 1:
            outlines = [tensors_outline(tree_leaves(state)) for state in states.values()]
            first = self._ranks.from_first(lambda: outlines)
            states = {
                index: state
                for index, state in states.items()
                if self._ranks.is_first or has_shards(state) or outlines[index] != first[index]
            }
        with self._frames.namespaces() as namespaces:
            variables = self._variables.capture(namespaces)
            now = self._parts.outlines_of_others(namespaces)
            changed = [name for name, first in self._other_models.items() if now.get(name, first) != first]
            unsaved = [*changed, *self._variables.unsaved(namespaces)]
        own = {
            "random": drawn,
            "at_epoch_start": self._at_epoch_start if in_use else drawn,
            "variables": variables,
            "unsaved": unsaved,
            "data": self.batches.state(in_use=in_use),
            "modes": self._parts.modes(),
            "bucket_orders": [buckets.order for buckets in self._buckets],
            "shares_buffers_next": [model.require_forward_param_sync for model in self._parts.data_parallel],
        }
        file = {"parts": states, "own": packing.pack(own)}
        self._random.restore(drawn)
        return file, {"format_version": FORMAT_VERSION, "ranks": self._ranks.size, "is_sharded": is_sharded}

    def read(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the ranks are as they were. If not, all take the first one's state."""
        metadata, rank = checkpoint.metadata, self._ranks.rank
        check_format(metadata["format_version"], FORMAT_VERSION, checkpoint.location.url)
        is_same = bool(metadata["ranks"] == self._ranks.size)
        if not is_same:
            change = f"the ranks went from {metadata['ranks']} to {self._ranks.size}"
            if metadata["is_sharded"]:
                raise CumulusError(f"{checkpoint.location.url} is sharded, and {change}. Run it as it was run before.")
            self.differences.append(f"{change}, so the epoch starts again and randomness differs")
        first = read_rank(checkpoint, 0)
        file = read_rank(checkpoint, rank) if rank and is_same else first
        self._states = [file["parts"].get(index, state) for index, state in first["parts"].items()]
        self._own = packing.unpack(file["own"], trusted=True, device=self._parts.device)
        if not is_same:
            self._own |= {"data": None, "random": None, "at_epoch_start": None}
        elif metadata["stage"] != "finished":
            for buckets, order in zip(self._buckets, self._own["bucket_orders"], strict=False):
                buckets.rehearse(order)
        return is_same

    def restore_before_epoch(self) -> None:
        """The script's lines at the top of the epoch are about to run for a second time."""
        self._restore(copy.deepcopy(self._own["variables"]), self._own["at_epoch_start"])

    def restore(self) -> None:
        """It undoes whatever those lines did."""
        own = self._own
        if own["data"] is not None:
            self.batches.load(own["data"])
        self._counters = {
            (place, name): value - self.batches.position
            for place, saved in own["variables"].items()
            for name, value in saved["values"].items()
            if type(value) is int and self.batches.position - value in (0, 1)
        }
        if flags := self._restore(own["variables"], own["random"]):
            self.differences.append(f"the flags {', '.join(flags)} start anew")
        self.differences += [f"`{name}` had changed, and was not passed to `epochs`" for name in own["unsaved"]]
        if any(has_cudnn_dropout(module, self._parts.device) for module in self._parts.modules):
            self.differences.append("cuDNN's dropout in a recurrent layer cannot be saved, so its masks differ")
        self._states, self._own = [], {}

    def check_counters(self, batches_since: int) -> None:
        """After each of a resume's first two batches. `enumerate` overwrites a number that was put back."""
        is_resumed_pass = self.batches.position > batches_since
        with self._frames.namespaces() as namespaces:
            self._counters = {
                (place, name): offset
                for (place, name), offset in self._counters.items()
                if is_resumed_pass and _is_count(namespaces.get(place, {}).get(name), batches_since + offset)
            }
        if batches_since > 1:  # One batch does not tell a count from a constant.
            fix = "and if it is for more than printing, write enumerate(batches, batches.start)"
            self.differences += [f"`{name}` counts from the resumed batch, {fix}" for _, name in self._counters]

    def _restore(self, variables: dict[str, Any], drawn: dict[str, Any] | None) -> list[str]:
        self._parts.load(self._states)
        self._parts.set_modes(self._own["modes"])
        for model, shares in zip(self._parts.data_parallel, self._own["shares_buffers_next"], strict=False):
            model.require_forward_param_sync = shares
        with self._frames.namespaces(writing=True) as namespaces:
            flags = self._variables.restore(namespaces, variables)
        if drawn is not None:
            self._random.restore(drawn)
        return flags


def _is_count(value: object, count: int) -> bool:
    return type(value) is int and value == count
