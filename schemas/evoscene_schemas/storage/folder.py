"""A store's root: on a disk, in object storage, or on the Hub. A file appears in it whole or not at all."""

import copy
import io
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import WORKSPACE
from evoscene_schemas.storage.hub import HubPath, MissingFile
from evoscene_schemas.storage.retry import retrying

T = TypeVar("T")
PARTIAL = f"{WORKSPACE}/partial"
_BLOCK = 32 << 20
Stream: TypeAlias = pa.NativeFile | io.BufferedReader


def open_folder(location: str | os.PathLike[str]) -> "Folder":
    """For reading. To write, make a `Folder`."""
    return HubFolder(str(location)) if str(location).startswith("hf://") else Folder(location)


class Folder:
    """Paths are relative to the root, with forward slashes. Passing faults of object storage are waited out."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location, self._is_patient = os.fspath(location), True
        if "://" not in self.location:
            self._fs, self.root = fs.LocalFileSystem(), str(Path(location).expanduser().resolve())
        elif self.location.startswith("hf://"):
            raise EvoSceneError(f"{location} cannot be written in place. Use a folder or s3://, and then `publish`.")
        elif urlsplit(self.location).password:  # Addresses are printed, and saved with runs.
            raise EvoSceneError("An address must not hold a key. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        else:
            try:
                # For S3 this asks for the bucket's region.
                self._fs, root = retrying(self.location, lambda: fs.FileSystem.from_uri(self.location))
            except pa.ArrowInvalid as error:
                raise EvoSceneError(f"Cannot use {location} ({error}). Give a folder, or s3://BUCKET/PATH.") from None
            self.root = root.rstrip("/")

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

    def retrying(self, path: str, action: Callable[[], T]) -> T:
        """Also for the whole of any work on a stream from `create`, which cannot go on after a fault."""
        return retrying(f"{self}/{path}", action) if self._is_patient and not self.is_local else action()

    @contextmanager
    def afterwards(self, tidy: Callable[["Folder"], None]) -> Iterator[None]:
        """After a failure it tidies with no patience, which would hold up the report or a Ctrl-C for minutes."""
        try:
            yield
        except BaseException:
            with suppress(OSError):  # The first error says more, and the next build sweeps up what is left.
                tidy(self.hasty())
            raise
        tidy(self)

    def hasty(self) -> "Folder":
        """The same folder, for which the first fault is an error."""
        other = copy.copy(self)
        other._is_patient = False
        return other

    def exists(self, path: str) -> bool:
        return self.retrying(path, lambda: self._fs.get_file_info(self.full(path))).type != fs.FileType.NotFound

    def list(self, path: str = "", *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        selector = fs.FileSelector(self.full(path), allow_not_found=True, recursive=recursive)
        found = self.retrying(path, lambda: self._fs.get_file_info(selector))
        return {info.path.removeprefix(f"{self.root}/"): info for info in found if info.is_file or not recursive}

    def open(self, path: str) -> Stream:
        file = self.retrying(path, lambda: self._fs.open_input_file(self.full(path)))
        if self.is_local:
            return file
        return io.BufferedReader(_Ranges(self, path, file), _BLOCK)  # Each read from object storage is a request.

    def read(self, path: str) -> bytes:
        with self.retrying(path, lambda: self._fs.open_input_file(self.full(path))) as file:
            return self.retrying(path, lambda: file.read_at(file.size(), 0))

    def download(self, path: str, into: Path) -> Path:
        """Copies a file somewhere below `into`, continuing from whatever an earlier try left there."""
        target = into / posixpath.basename(path)

        def fetch() -> None:
            try:
                source = self._fs.open_input_file(self.full(path))
            except FileNotFoundError:
                raise MissingFile(f"{self}/{path} is missing") from None
            with source, target.open("ab") as sink:
                source.seek(min(sink.tell(), source.size()))
                shutil.copyfileobj(source, sink, _BLOCK)

        retrying(f"{self}/{path}", fetch)  # A folder that is read through a cache is on a network too.
        return target

    @contextmanager
    def on_disk(self, path: str) -> Iterator[Path]:
        """The file itself if it is local, and otherwise a copy for the time being."""
        if self.is_local:
            yield Path(self.full(path))
            return
        with tempfile.TemporaryDirectory(prefix="evoscene-") as scratch:
            yield self.download(path, Path(scratch))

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
            self.move(partial, path)
        except BaseException:
            with suppress(OSError):
                self.hasty().remove(partial)
            raise

    def write(self, path: str, data: bytes) -> None:
        def write() -> None:
            with self.create(path) as stream:
                stream.write(data)

        self.retrying(path, write)

    def move(self, path: str, to: str) -> None:
        self._make_parent(to)
        if self.is_local:
            self._fs.move(self.full(path), self.full(to))
            return
        # Each half can be repeated. A whole move cannot, once it has removed its source.
        self.retrying(to, lambda: self._fs.copy_file(self.full(path), self.full(to)))
        self.remove(path)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.retrying(path, lambda: self._fs.delete_file(self.full(path)))

    def remove_tree(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.retrying(path, lambda: self._fs.delete_dir(self.full(path)))

    def _make_parent(self, path: str) -> None:
        if self.is_local:  # Object storage has no folders.
            self._fs.create_dir(posixpath.dirname(self.full(path)))


class _Ranges(io.RawIOBase):
    """Reads by position, so that a fault costs one block and not the whole stream."""

    def __init__(self, folder: Folder, path: str, file: pa.NativeFile) -> None:
        self.folder, self.path, self.file, self.position = folder, path, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.folder.retrying(self.path, lambda: self.file.read_at(len(buffer), self.position))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


class HubFolder(Folder):
    """Read-only, at one commit. Whole files only: the Hub counts each range against a limit on requests."""

    def __init__(self, location: str) -> None:
        self.hub = HubPath.parse(location).pinned()
        self.location = self.root = str(self.hub)
        self._fs = None

    def exists(self, path: str) -> bool:
        try:
            self.hub.download(self._in_repo(path))
        except MissingFile:
            return False
        return True

    def list(self, path: str = "", *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        return {name: info for name, info in self._files.items() if not path or name.startswith(f"{path}/")}

    def open(self, path: str) -> Stream:
        with self.on_disk(path) as copy:
            return pa.OSFile(str(copy))  # An open file outlives its name.

    def read(self, path: str) -> bytes:
        return self.hub.download(self._in_repo(path)).read_bytes()

    def download(self, path: str, into: Path) -> Path:
        return self.hub.download(self._in_repo(path), into)

    @cached_property
    def _files(self) -> dict[str, fs.FileInfo]:
        top = self._in_repo("")
        sizes = {name.removeprefix(top): file.size for name, file in self.hub.files().items() if name.startswith(top)}
        return {name: fs.FileInfo(name, fs.FileType.File, size=size) for name, size in sizes.items()}

    def __getstate__(self) -> dict:
        return {key: value for key, value in vars(self).items() if key != "_files"}  # Arrow's entries do not pickle.

    def _in_repo(self, path: str) -> str:
        return posixpath.join(self.hub.path, path)
