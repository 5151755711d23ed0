"""Finding a fit's store among those of its run, and telling the user where it resumes."""

import itertools
import logging
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from cumulus.runs.attempt import Attempt
from cumulus.runs.run import Run
from cumulus.storage.checkpoints import Checkpoint, CheckpointStore
from cumulus.storage.locations import Location
from cumulus.training.agreement import Ranks
from cumulus.training.identity import digest
from cumulus.training.marks import FitMarks

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class FoundFit:
    """What the first rank tells the others."""

    attempt: Attempt
    store_name: str
    newest: Checkpoint | None
    is_scheduled: bool

    @classmethod
    def claim(cls, run: Run, store_name: str) -> "FoundFit":
        store = run.attempt.checkpoints(store_name)
        store.claim()
        # A copy of the attempt, since each rank needs an event log of its own.
        return cls(replace(run.attempt), store_name, store.latest(), run.is_scheduled)

    def store(self, keep: int) -> CheckpointStore:
        store = self.attempt.checkpoints(self.store_name, keep=keep)
        if self.newest is not None:
            store.resumed_from(self.newest)
        return store

    def say(self, message: str) -> None:
        """On the first rank."""
        logger.warning(message)
        self.attempt.events.note(message)

    def announce_resume(self, place: str) -> None:
        """On the first rank."""
        assert self.newest is not None
        afresh = "" if self.is_scheduled else " CUMULUS_RESUME=0 starts afresh."
        logger.warning("Resuming at %s from %s.%s", place, self.newest.location.url, afresh)
        self.attempt.events.note(f"resumed at {place}")

    def announce_differences(self, ranks: Ranks, differences: Iterable[str]) -> None:
        """All ranks call this, each with what it could not put back."""
        if everyones := dict.fromkeys(itertools.chain(*ranks.gather(list(differences)))):
            self.say(f"This resume is not exact: {'; '.join(everyones)}.")


def find_fit(run: Run, kind: str, marks: FitMarks) -> FoundFit:
    """On the first rank. It claims the store of the earlier fit that is shown to be this one, or else a new one."""
    url = run.attempt.checkpoint_url
    saved, passed_over, name = newest_in(url, store_names(url, kind)), None, None
    for candidate, checkpoint in saved.items():
        differences, is_at_same_point = _compare(marks, checkpoint, in_job=run.is_scheduled)
        if not differences:
            name = candidate
            break
        if is_at_same_point:
            passed_over = why_not_resumed(checkpoint, differences)
    found = FoundFit.claim(run, name or unused_name(store_prefix(kind, marks), saved))
    if found.newest is None and passed_over:
        found.say(passed_over)
    return found


def may_be_of(kind: str, marks: FitMarks, attempt: Attempt, _finished: bool) -> bool:
    """Outside a job each fit has a run, and those with equal settings look alike until their checkpoints are read."""
    saved = newest_in(attempt.checkpoint_url, store_names(attempt.checkpoint_url, kind))
    for checkpoint in saved.values():
        differences, is_at_same_point = _compare(marks, checkpoint, in_job=False)
        if is_at_same_point or not differences:
            return True
    return not saved


def store_names(url: str, kind: str) -> list[str]:
    folder = Location.parse("checkpoint folder", url)
    with folder.must_be_writable("checkpoint folder"):
        return sorted(name for name in folder.names() if name.startswith(f"{kind}-"))


def newest_in(url: str, names: Iterable[str]) -> dict[str, Checkpoint]:
    """Of each of those stores that has one. It is not verified."""
    return {name: saved[0] for name in names if (saved := CheckpointStore(f"{url}/{name}").committed())}


def store_prefix(kind: str, marks: FitMarks) -> str:
    """The stores of fits with equal settings differ only in the number after this."""
    return f"{kind}-{digest(marks.settings)}-"


def unused_name(prefix: str, taken: Container[str]) -> str:
    return next(name for count in itertools.count(1) if (name := f"{prefix}{count}") not in taken)


def why_not_resumed(checkpoint: Checkpoint, differences: Iterable[str]) -> str:
    kept = f"The one in {checkpoint.location.url} is kept, and differs in its {' and '.join(differences)}."
    return f"This fit starts from its beginning. {kept}"


def _compare(marks: FitMarks, checkpoint: Checkpoint, *, in_job: bool) -> tuple[list[str], bool]:
    """How the fit that was saved differs, and whether the script had finished the same fits before it."""
    earlier = FitMarks.saved_in(checkpoint.metadata, checkpoint.location.url)
    assert earlier is not None
    is_finished = checkpoint.metadata["stage"] == "finished"
    return marks.differences(earlier, finished=is_finished, in_job=in_job), earlier.history == marks.history
