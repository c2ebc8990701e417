"""A store's root, on a disk or in object storage, in which a file appears whole or not at all."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from evoscene_schemas.manifest import WORKSPACE

PARTIAL = f"{WORKSPACE}/partial"


class Folder:
    """Paths are relative to the root, with forward slashes."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        if "://" in self.location:
            self._fs, self.root = fs.FileSystem.from_uri(self.location.rstrip("/"))
        else:
            self._fs, self.root = fs.LocalFileSystem(), str(Path(location).expanduser().resolve())

    def __str__(self) -> str:
        return self.location

    @property
    def is_local(self) -> bool:
        return isinstance(self._fs, fs.LocalFileSystem)

    @property
    def address(self) -> str:
        """The location, as another process in another folder must write it."""
        return self.root if self.is_local else self.location

    def full(self, path: str) -> str:
        return f"{self.root}/{path}" if path else self.root

    def exists(self, path: str) -> bool:
        return self._fs.get_file_info(self.full(path)).type != fs.FileType.NotFound

    def list(self, path: str = "", *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        found = self._fs.get_file_info(fs.FileSelector(self.full(path), allow_not_found=True, recursive=recursive))
        return {info.path.removeprefix(f"{self.root}/"): info for info in found if info.is_file or not recursive}

    def open(self, path: str) -> pa.NativeFile:
        return self._fs.open_input_stream(self.full(path), compression=None)

    def read(self, path: str) -> bytes:
        with self.open(path) as stream:
            return stream.read()

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        partial = f"{PARTIAL}/{uuid.uuid4().hex}"
        self._make_parent(partial)
        try:
            with self._fs.open_output_stream(self.full(partial), compression=None) as stream:
                yield stream
            if self.is_local:  # Else a power cut could leave the final name on unwritten blocks.
                with Path(self.full(partial)).open("rb") as written:
                    os.fsync(written.fileno())
            self._make_parent(path)
            self._fs.move(self.full(partial), self.full(path))
        finally:
            self.remove(partial)

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as stream:
            stream.write(data)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_file(self.full(path))

    def remove_tree(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_dir(self.full(path))

    def _make_parent(self, path: str) -> None:
        if self.is_local:  # Object storage has no folders.
            self._fs.create_dir(posixpath.dirname(self.full(path)))
