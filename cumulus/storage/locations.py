"""A file or folder on local disk or at any fsspec URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from cumulus.errors import CumulusError, InputError
from cumulus.storage.files import expand_home


@dataclass(frozen=True)
class Location:
    filesystem: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def parse(cls, name: str, url: "str | os.PathLike[str]") -> "Location":
        """`name` is what an error calls the value."""
        text = os.fspath(url)
        if "://" not in text:
            # fsspec would read "::" in a folder's name as a chain of filesystems.
            return cls(LocalFileSystem(), str(expand_home(text).absolute()))
        try:
            filesystem, path = fsspec.core.url_to_fs(text)
        except (ImportError, ValueError) as error:
            fix = "Check the URL's scheme and install its package: s3fs for s3://, gcsfs for gs://."
            raise InputError(name, text, f"cannot be opened ({error})", fix) from None
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.filesystem, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if isinstance(self.filesystem, LocalFileSystem) else None

    @property
    def url(self) -> str:
        return self.path if self.local_path else str(self.filesystem.unstrip_protocol(self.path))

    def open(self, mode: Literal["rb", "wb"]) -> IO[bytes]:
        if self.local_path:
            if mode == "wb":
                self.local_path.parent.mkdir(parents=True, exist_ok=True)
            return self.local_path.open(mode)
        return cast(IO[bytes], self.filesystem.open(self.path, mode))

    @contextmanager
    def must_be_writable(self, name: str) -> Iterator[None]:
        """Around the first use, so that a failure names the place. `name` is what the error calls it."""
        try:
            yield
        except CumulusError:
            raise
        except Exception as error:  # An object store's errors, such as missing credentials, are no OSError.
            problem = f"cannot be written ({getattr(error, 'strerror', None) or error})"
            raise InputError(name, self.url, problem, "Choose one that can.") from error

    def names(self) -> list[str]:
        """What this folder holds now. fsspec would otherwise answer from its cache of listings."""
        self.filesystem.invalidate_cache()
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self.filesystem.ls(self.path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.rm(self.path, recursive=True)
