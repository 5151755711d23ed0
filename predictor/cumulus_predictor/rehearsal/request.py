"""What to rehearse, and on which terms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from cumulus.errors import InputError
from cumulus.storage.home import Home
from cumulus.units import parse_duration, parse_size
from cumulus_predictor.catalogue.cards import Card
from cumulus_predictor.catalogue.gpus import GpuModel, require_gpu

DEFAULT_GPU = "A100-80GB"
MOST_GPUS = 1024
_MOST_STEPS = 10**9
_SHARE_OF_FREE_RAM = 0.8


@dataclass(frozen=True, kw_only=True)
class RehearsalRequest:
    command: Sequence[str] = field(kw_only=False)
    """The program and its arguments."""
    gpu: str | None = None
    """A catalogue name or a size. By default the card is an A100 that never fills up."""
    gpu_count: int = 1
    """How many GPUs the command finds."""
    steps: int | None = None
    """Stop after so many optimizer steps, instead of when memory has settled."""
    time_limit: str | float = "10m"
    memory_limit: str | None = None
    """Host RAM; by default four fifths of what is free."""
    cwd: "str | os.PathLike[str] | None" = None
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables beside this process's own."""
    snapshot: "str | os.PathLike[str] | None" = None
    """Where to write PyTorch's memory snapshot."""
    plot: "str | os.PathLike[str] | None" = None
    """Where to draw the timeline."""
    show_output: bool = False
    """Pass what the command prints on to standard error."""
    allow_network: bool = False
    unconfined: bool = False
    home: Home | None = None
    fingerprint: str | None = None
    """Of the job that this sizes. The site's trees learn from its measured runs what rehearsals miss."""

    def __post_init__(self) -> None:
        words = self.command
        if isinstance(words, str) or not words or not all(isinstance(word, str | os.PathLike) for word in words):
            fix = "Give the program and each argument by itself, as in ['python', 'train.py']."
            raise InputError("command", words, "is not a list of words", fix)
        object.__setattr__(self, "command", [os.fspath(word) for word in words])
        for text in (*self.command, *self.env, *self.env.values()):
            if not isinstance(text, str) or "\0" in text:
                raise InputError("argument or variable", text, "is not plain text", "Use text without NUL characters.")
        for name, value, most in (("gpu_count", self.gpu_count, MOST_GPUS), ("steps", self.steps, _MOST_STEPS)):
            if value is not None and not (type(value) is int and 1 <= value <= most):
                raise InputError(name, value, "is out of range", f"Use a whole number from 1 to {most:,}.")
        if not self.working_folder.is_dir():
            raise InputError("cwd", str(self.cwd), "is not a folder", "Name the one that the command runs in.")
        for name, path in (("snapshot", self.snapshot), ("plot", self.plot)):
            if path is not None and (Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK)):
                raise InputError(name, os.fspath(path), "cannot be written", "Name a file in a folder that exists.")
        if self.plot is not None and Path(self.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError("plot", os.fspath(self.plot), "is not a picture's name", "End it in .png, .svg or .pdf.")
        if self.fingerprint is not None and not str(self.fingerprint).isalnum():
            raise InputError("fingerprint", self.fingerprint, "is not a job's", "Use letters and digits.")
        _ = self.card, self.seconds, self.ram_bytes

    @property
    def card(self) -> Card | None:
        return None if self.gpu is None else Card.named(self.gpu)

    @property
    def stand_in(self) -> GpuModel:
        """The model whose kernels are chosen."""
        return require_gpu((self.card and self.card.model) or DEFAULT_GPU)

    @property
    def working_folder(self) -> Path:
        return Path(self.cwd or ".").absolute()

    @property
    def seconds(self) -> float:
        return parse_duration("time_limit", self.time_limit)

    @property
    def ram_bytes(self) -> int:
        if self.memory_limit is None:
            return round(_SHARE_OF_FREE_RAM * psutil.virtual_memory().available)
        return parse_size("memory_limit", self.memory_limit)
