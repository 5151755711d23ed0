"""What a fit is known by. Its order is not enough, since a script may pass over the work that it has finished."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cumulus.storage.checkpoints import Checkpoint
from cumulus.storage.files import check_format
from cumulus.training.data.randomness import Generators, chosen_seed
from cumulus.training.identity import digest
from cumulus.training.place import current_place
from cumulus.training.state.contents import contents
from cumulus.training.state.outline import outline

FORMAT_VERSION = 1
_PLACE, _TURN, _REPEATS = "place in the script", "loop variables", "order"


@dataclass(frozen=True)
class FitMarks:
    """Checksums, by the names that the user is told when one differs."""

    settings: dict[str, object]
    """The same in every attempt."""
    signs: dict[str, object]
    """These change if the script is not seeded, or is edited."""
    history: str
    """The places of the fits that this execution of the script has finished."""

    @classmethod
    def take(
        cls,
        settings: Mapping[str, object],
        data: object,
        weights: Iterable[Any],
        finished: Sequence[tuple[str, str]],
        *,
        limits: object = None,
    ) -> "FitMarks":
        """Where the script asks for training. `finished` has the `summary` of each fit before this one.

        `limits` say how long it trains. Outside a job, a fit that has other ones still resumes.
        """
        place = current_place()
        settings = {**settings, _TURN: contents(place.loop_variables) if place.loop_variables else None}
        signs: dict[str, object] = {
            _PLACE: digest(place.calls) if place.calls else None,
            "data": contents(data),
            "samples": contents(data, "arrays"),
            "limits": digest(limits),
            "seed": chosen_seed(),
            "random state": zlib.crc32(b"".join(Generators().capture().values())),
            "first weights": digest([outline(value.data) for value in weights]),
        }
        marks = cls(settings, signs, digest([place for place, _ in finished]))
        repeats = sum(summary == marks.summary() for summary in finished)
        return replace(marks, settings={**settings, _REPEATS: repeats})

    @classmethod
    def saved_in(cls, metadata: Mapping[str, Any], where: str) -> "FitMarks | None":
        """None for a checkpoint of the first release, which knew a fit by its order."""
        if (record := metadata.get("fit")) is None:
            return None
        check_format(record.get("format_version"), FORMAT_VERSION, where)
        return cls(record["settings"], record["signs"], record["history"])

    def record(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    def summary(self) -> tuple[str, str]:
        """Of its place, and of what it trains on what."""
        settings = {name: value for name, value in self.settings.items() if name != _REPEATS}
        return digest([self.signs[_PLACE], self.settings[_TURN]]), digest([settings, self.signs["data"]])

    def named(self, name: str | None, copy: int) -> "FitMarks":
        """A name that the script gives stands for its place. `copy` tells apart processes that each train alone."""
        marks = replace(self, settings={**self.settings, "name": name, "process": copy})
        if name is None:
            return marks
        return replace(marks, settings={**marks.settings, _TURN: name}, signs={**marks.signs, _PLACE: name})

    def differences(self, saved: "FitMarks", *, finished: bool, in_job: bool) -> list[str]:
        """Nothing, if the fit that was saved is shown to be this one."""
        same = {name for name, value in self.signs.items() if saved.signs.get(name) == value}
        # A script that has come the same way, or is in the same turn of the same loop, is at the same fit.
        is_pinned = self.history == saved.history or (_PLACE in same and self.settings[_TURN] is not None)
        # In a job nobody has edited them, so the script has worked out what is left, and counts from 0 again.
        needed = ["limits"] if in_job else []
        if finished or not is_pinned:  # A finished fit is what a script passes over, and another takes its place.
            needed += [_PLACE, "data", "seed"]
        elif "random state" in same and not in_job:  # Only a job's variables are sure to be the same again.
            needed += ["samples"]
        if finished and ("random state" in same or self.signs[_PLACE] is None):
            needed += ["random state", "first weights"]
        changed = [name for name, value in self.settings.items() if saved.settings.get(name) != value]
        return changed + [name for name in needed if name not in same]

    def doubts(self, checkpoint: Checkpoint) -> list[str]:
        """What the user must know about a resume from there."""
        if (saved := self.saved_in(checkpoint.metadata, checkpoint.location.url)) is None:
            doubt = "an earlier release knew this fit by its order, which is another's if the script has skipped a fit"
            return [doubt] if checkpoint.metadata["stage"] == "finished" else []
        return [] if saved.signs["samples"] == self.signs["samples"] else ["the data given to `fit` has changed"]
