"""A checkpoint with one file for each rank."""

from typing import Any

from cumulus.errors import CumulusError
from cumulus.storage import snapshot
from cumulus.storage.checkpoints import Checkpoint, CheckpointStore, StoredFile
from cumulus.storage.locations import Location
from cumulus.training.agreement import Ranks
from cumulus.training.saving.files import write
from cumulus.training.saving.layouts import SingleFile


class EachRank(SingleFile):
    """The first rank commits once all have written."""

    def __init__(self, ranks: Ranks) -> None:
        self.is_writer = True
        # Writes run in the background, beside the collectives of training.
        self._ranks = Ranks(ranks.size, ranks.timeout)

    def commit(self, store: CheckpointStore, state: dict[str, Any], metadata: dict[str, Any], pinned: bool) -> Location:
        name = self._ranks.from_first(store.next_name)
        own: StoredFile | str
        try:
            own = store.write_file(name, _file(self._ranks.rank), lambda stream: write(state, stream))
        except Exception as error:  # The other ranks are waiting to hear of it.
            own = str(error) or repr(error)
        outcomes = self._ranks.gather(own)

        def finish() -> None:
            if problems := [outcome for outcome in outcomes if isinstance(outcome, str)]:
                store.discard(name)
                raise CumulusError(problems[0])
            store.commit(name, [file for file in outcomes if isinstance(file, StoredFile)], metadata, pinned=pinned)

        self._ranks.from_first(finish)
        return store.location / name

    def close(self) -> None:
        self._ranks.close()


def read_rank(checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
    with checkpoint.open(_file(rank)) as stream:
        return dict(snapshot.load(stream, "torch"))


def _file(rank: int) -> str:
    return f"rank-{rank}.pt"
