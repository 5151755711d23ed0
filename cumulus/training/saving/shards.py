"""Checkpoints whose tensors are spread over the ranks.

The main file is an ordinary checkpoint in which each sharded tensor has been replaced by a description.
The tensors lie beside it in the format of `torch.distributed.checkpoint`, which can be read on any number of ranks.
"""

import copy
import importlib
import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import torch

from cumulus.errors import CumulusError, InputError
from cumulus.storage.locations import Location

_DESCRIPTION = "cumulus_shard"

Places = dict[str, Any]
"""For each description, by its key, a tensor that is spread over the ranks as its own is to be."""


def is_sharded(value: object) -> bool:
    # Importing DTensor takes a second, and nothing can be one until somebody has.
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(value, tensors.DTensor)


def is_spread(value: object) -> bool:
    """A DTensor, or the older ShardedTensor that the first FSDP saves."""
    return is_sharded(value) or (isinstance(value, torch.Tensor) and hasattr(type(value), "local_shards"))


def settled(value: Any) -> Any:
    """A gradient may still be a sum over the ranks that nobody has taken. No file can hold that."""
    if not is_sharded(value) or not any(placement.is_partial() for placement in value.placements):
        return value
    from torch.distributed.tensor import Replicate

    return value.redistribute(placements=[Replicate() if item.is_partial() else item for item in value.placements])


def gathered(checkpoint: dict[str, Any], *, keep: bool) -> dict[str, Any]:
    """All ranks call this. One tensor at a time is whole on the GPU, and only a rank that says `keep` holds them."""

    def gather(tensor: Any) -> Any:
        whole = tensor.full_tensor()
        return whole.cpu() if keep else None

    return dict(_replaced(checkpoint, is_sharded, gather))


def like(value: Any, model: Any) -> Any:
    """A whole tensor, sharded as `model` is if that has its shape. Anything else is returned as it is."""
    if not is_sharded(model) or is_sharded(value) or not torch.is_tensor(value) or value.shape != model.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(model.device), model.device_mesh, model.placements)


def load_weights(module: torch.nn.Module, state_dict: Mapping[str, Any], *, strict: bool) -> None:
    """From whole tensors or from shards."""
    current = module.state_dict()
    module.load_state_dict({name: like(value, current.get(name)) for name, value in state_dict.items()}, strict=strict)


def load_optimizers(optimizers: Iterable[torch.optim.Optimizer], states: Iterable[dict[str, Any]]) -> None:
    for optimizer, saved in zip(optimizers, states, strict=True):
        parameters = [value for group in optimizer.param_groups for value in group["params"]]
        state = {
            index: {name: like(value, parameters[index]) for name, value in values.items()}
            for index, values in saved["state"].items()
        }
        optimizer.load_state_dict({**saved, "state": state})


def places(pairs: Iterable[tuple[Any, Any]]) -> Places:
    """From pairs of a value in a main file and the tensor that it belongs to. Those that do not match are dropped."""
    return {
        value[_DESCRIPTION]: model
        for value, model in pairs
        if _is_description(value) and model is not None and list(model.size()) == value["shape"]
    }


def save(state: dict[str, Any], open_file: Callable[[str], Any], group: Any) -> dict[str, Any]:
    """Write this rank's shards to the streams that `open_file` gives. Returns what belongs in the main file."""
    dcp = _library()
    tensors: dict[str, Any] = {}

    def describe(tensor: Any) -> dict[str, Any]:
        key = str(len(tensors))
        tensors[key] = tensor
        dimensions = [getattr(placement, "dim", None) for placement in tensor.placements] if is_sharded(tensor) else [0]
        return {_DESCRIPTION: key, "shape": list(tensor.size()), "dtype": tensor.dtype, "split": dimensions}

    main = dict(_replaced(state, is_spread, describe))
    writer = dcp.FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
    writer.fs = _filesystem(open_file)
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, process_group=group)
    return main


def filled(
    main: dict[str, Any], folder: Location, *, trusted: bool, mesh: Any = None, models: Places | None = None
) -> dict[str, Any]:
    """With tensors in place of the descriptions. One that has a model is cut as that is. The others are this rank's
    shards on `mesh` if they were saved from one like it, or else whole."""
    tensors: dict[str, Any] = {}

    def allocate(description: dict[str, Any]) -> Any:
        from torch.distributed.tensor import Replicate, Shard, empty

        if (model := (models or {}).get(description[_DESCRIPTION])) is not None:
            is_chunked = is_spread(model) and not is_sharded(model)
            tensor = model if is_chunked else torch.empty_like(model, dtype=description["dtype"])
        elif mesh is None or mesh.ndim != len(description["split"]):
            tensor = torch.empty(description["shape"], dtype=description["dtype"])
        else:
            placements = [Replicate() if dimension is None else Shard(dimension) for dimension in description["split"]]
            tensor = empty(description["shape"], dtype=description["dtype"], device_mesh=mesh, placements=placements)
        tensors[description[_DESCRIPTION]] = tensor
        return tensor

    checkpoint = dict(_replaced(main, _is_description, allocate))
    if not tensors:
        return main
    if not trusted:
        fix = "Pass weights_only=False if you trust it, or make one file of it with `consolidate`."
        raise InputError("checkpoint", folder.url, "is sharded, and reading shards runs code from their index", fix)
    dcp = _library()
    reader = dcp.FileSystemReader(".")
    reader.fs = _filesystem(lambda file: (folder / file).open("rb"))
    # Until torch 2.7 only the deprecated function can read without the other ranks.
    load = dcp.load if "no_dist" in inspect.signature(dcp.load).parameters else dcp.load_state_dict
    with _plain_errors():
        load(tensors, storage_reader=reader, no_dist=True)
    return checkpoint


def _is_description(value: object) -> bool:
    return isinstance(value, dict) and _DESCRIPTION in value


def _library() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")


def _replaced(value: Any, matches: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    if matches(value):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, matches, replace) for item in value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _replaced(item, matches, replace) for key, item in value.items()})
        return result
    return value


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # That there is no process group.
            warnings.filterwarnings("ignore", "`load_state_dict` is deprecated")
            yield
    except _library().CheckpointException as error:  # It is no Exception, and holds one traceback for each rank.
        rank, (cause, _) = next(iter(error.failures.items()))
        raise CumulusError(f"rank {rank}: {cause}") from cause


def _filesystem(open_file: Callable[[str], Any]) -> Any:
    """Leads the reads and writes of `torch.distributed.checkpoint` through the store, which may be at any URL."""
    from torch.distributed.checkpoint.filesystem import FileSystem

    class Store(FileSystem):
        @contextmanager
        def create_stream(self, path: "str | os.PathLike[str]", mode: str) -> Iterator[io.IOBase]:
            # Nothing counts before the manifest does, so a temporary name and a rename would add nothing.
            with open_file(PurePath(path).name.removesuffix(".tmp")) as stream:
                yield stream

        def rename(self, path: object, new_path: object) -> None:
            pass

        def mkdir(self, path: object) -> None:
            pass

        def exists(self, path: object) -> bool:
            return False

    return Store()
