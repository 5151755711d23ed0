"""A user's own code, named as FILE.py:FACTORY. It has no config."""

from pathlib import Path

from cumulus.errors import InputError
from cumulus_predictor.kinds.model import Model


class Factory(Model):
    kind = "factory"
    settled = ("batch_size", "sequence_length", "image_size", "frames", "attention")  # It brings its own batch.


def factory_model(reference: str) -> Factory:
    """Only the command's --trace option gets here, so a name in a table or a profile can never run code."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError("trace", reference, "names no function", "Write FILE.py:FACTORY, such as model.py:build.")
    if not Path(file).is_file():
        raise InputError("file", file, "does not exist", "Check the path.")
    return Factory(f"{Path(file).absolute()}:{name}", {})
