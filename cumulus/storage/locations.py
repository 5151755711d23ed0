"""A file or folder on local disk or at any fsspec URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from cumulus.errors import CumulusError, InputError, hide_passwords
from cumulus.storage.files import expand_home, replacing

_PART_BYTES = 64 * 2**20
"""S3 takes 10,000 parts, so a file may have 625 GiB."""


@dataclass(frozen=True)
class Location:
    filesystem: fsspec.AbstractFileSystem
    path: str
    address: str
    """What `parse` takes, as the user wrote it. fsspec's own leaves out the host, the account and any chain."""

    @classmethod
    def parse(cls, name: str, url: "str | os.PathLike[str]") -> "Location":
        """`name` is what an error calls the value."""
        text = os.fspath(url)
        if "://" not in text:
            # fsspec would read "::" in a folder's name as a chain of filesystems.
            return cls(LocalFileSystem(), path := str(expand_home(text).absolute()), path)
        try:
            filesystem, path = fsspec.core.url_to_fs(text)
        except (ImportError, ValueError) as error:
            fix = "Check the URL's scheme and install its package: s3fs for s3://, gcsfs for gs://."
            raise InputError(name, text, f"cannot be opened ({error})", fix) from None
        path, (scheme, _, rest) = path.rstrip("/"), text.rpartition("://")
        return cls(
            filesystem, path, path if isinstance(filesystem, LocalFileSystem) else f"{scheme}://{rest.rstrip('/')}"
        )

    def __truediv__(self, name: str) -> "Location":
        return Location(self.filesystem, f"{self.path}/{name}", f"{self.address}/{name}")

    @property
    def parent(self) -> "Location":
        return Location(self.filesystem, self.path.rpartition("/")[0], self.address.rpartition("/")[0])

    @property
    def url(self) -> str:
        """For messages."""
        return hide_passwords(self.address)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if isinstance(self.filesystem, LocalFileSystem) else None

    def open(self, mode: Literal["rb", "wb"]) -> IO[bytes]:
        if mode == "wb":
            self._make_folder()
        if self.local_path:
            return self.local_path.open(mode)
        return cast(IO[bytes], self.filesystem.open(self.path, mode, block_size=_PART_BYTES if mode == "wb" else None))

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Readers see either all of the old content or all of the new."""
        if self.local_path:
            with replacing(self.local_path) as stream:
                yield stream
            return
        self._make_folder()
        upload = self.filesystem.open(self.path, "wb", block_size=_PART_BYTES, autocommit=False)
        try:
            yield upload
            upload.close()
        except BaseException:
            if isinstance(upload, AbstractBufferedFile):
                upload.closed = True  # adlfs completes an upload whenever it is closed, as the garbage collector would.
            upload.discard()
            raise
        upload.commit()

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
            self.filesystem.rm(self.path, recursive=not self.filesystem.isfile(self.path))

    def _make_folder(self) -> None:
        """Object stores, which are the asynchronous filesystems, have no folders and would make a bucket."""
        if not self.filesystem.async_impl:
            self.filesystem.makedirs(self.parent.path or "/", exist_ok=True)
