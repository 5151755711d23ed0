"""How a checkpoint is divided into the store's files."""

from collections.abc import Callable
from typing import Any

from cumulus.errors import CumulusError
from cumulus.storage import snapshot
from cumulus.storage.checkpoints import Checkpoint, CheckpointStore, StoredFile
from cumulus.storage.locations import Location
from cumulus.training.agreement import Ranks
from cumulus.training.saving import shards
from cumulus.training.saving.files import KEY, MAIN_FILE, OWN_FILES, check_version, write


class SingleFile:
    """The first rank has the whole checkpoint, and writes it."""

    def __init__(self, ranks: Ranks) -> None:
        self.is_writer = ranks.is_first

    def commit(self, store: CheckpointStore, state: dict[str, Any], metadata: dict[str, Any], pinned: bool) -> Location:
        """Returns the checkpoint's folder."""
        return store.save({MAIN_FILE: lambda stream: write(state, stream)}, metadata, pinned=pinned).location

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Either layout reads both, since a run may come back with another strategy."""
        with checkpoint.open(MAIN_FILE) as stream:
            main = snapshot.load(stream, "torch")
        check_version(main, checkpoint.location.url)
        return shards.filled(main, checkpoint.location, trusted=True, mesh=self._mesh(), models=self._places(main))

    def close(self) -> None:
        """It holds nothing open."""

    def _mesh(self) -> Any:
        return None

    def _places(self, main: dict[str, Any]) -> shards.Places:
        return {}


class Sharded(SingleFile):
    """Every rank writes its own shards, and the first commits once all have."""

    def __init__(self, ranks: Ranks, module: Any) -> None:
        self.is_writer = True
        self._module = module
        # Writes run in the background, beside the collectives of training.
        self._ranks = Ranks(ranks.size, ranks.timeout)

    def commit(self, store: CheckpointStore, state: dict[str, Any], metadata: dict[str, Any], pinned: bool) -> Location:
        name = self._ranks.from_first(store.next_name)
        own: list[StoredFile] = []
        try:
            main = self._write_own(state, lambda file: store.writing(name, file, own.append))
            files = [file for files in self._ranks.gather(own) for file in files]

            def finish() -> None:
                files.append(store.write_file(name, MAIN_FILE, lambda stream: write(main, stream)))
                store.commit(name, files, metadata, pinned=pinned)

            self._ranks.from_first(finish)
        except Exception:
            if self._ranks.is_first:
                store.discard(name)
            raise
        return store.location / name

    def close(self) -> None:
        self._ranks.close()

    def _write_own(self, state: dict[str, Any], open_file: Callable[[str], Any]) -> dict[str, Any]:
        """Returns what belongs in the main file. If one rank fails, all do."""
        return shards.save(state, open_file, self._ranks.group)

    def _mesh(self) -> Any:
        return next((value.device_mesh for value in self._module.parameters() if shards.is_sharded(value)), None)

    def _places(self, main: dict[str, Any]) -> shards.Places:
        """Each parameter may have a mesh of its own, and need not be cut as it was when it was saved."""
        weights, parameters, ours = self._module.state_dict(), dict(self._module.named_parameters()), main[KEY]
        pairs = [(value, weights.get(name)) for name, value in main["state_dict"].items()]
        pairs += [(value, parameters.get(name)) for name, value in ours["gradients"].items()]
        for shape, saved in zip(ours["optimizers"], main["optimizer_states"], strict=False):
            names = [name for group in shape["groups"] for name in group]
            for index, values in saved["state"].items():
                pairs += [(value, parameters.get(names[index])) for value in values.values()]
        return shards.places(pairs)


class OwnFiles(Sharded):
    """Every rank writes the files that it has under `OWN_FILES`. Reading puts the stored checkpoint there."""

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return {**super().read(checkpoint), OWN_FILES: checkpoint}

    def _write_own(self, state: dict[str, Any], open_file: Callable[[str], Any]) -> dict[str, Any]:
        problem = None
        try:
            for file, content in state[OWN_FILES].items():
                with open_file(file) as stream:
                    write(content, stream)
        except Exception as error:  # The other ranks must hear of it, or they would wait for this one.
            problem = f"rank {self._ranks.rank}: {error}"
        problems = self._ranks.gather(problem)
        if problem := self._ranks.from_first(lambda: next(filter(None, problems), None)):
            raise CumulusError(problem)
        return {**state, OWN_FILES: None}

    def _places(self, main: dict[str, Any]) -> shards.Places:
        return {}
