"""The files of a store: on a disk, in object storage, or on the Hub. A file appears whole or not at all."""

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
    """Opens a local folder, an S3 address or a Hub dataset for reading. To write, make a `Folder`."""
    if str(location).startswith("hf://"):
        return HubFolder(str(location))
    return Folder(location)


class Folder:
    """Reads and writes the files below one root, on a disk or in object storage.

    Paths are relative to the root, with forward slashes. Transient faults of object storage are waited out.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self._should_retry = True
        if "://" not in self.location:
            self._fs = fs.LocalFileSystem()
            self.root = str(Path(location).expanduser().resolve())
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
        """Whether the files are on a file system of this machine."""
        return isinstance(self._fs, fs.LocalFileSystem)

    @property
    def address(self) -> str:
        """The location, in a form that also works for a process with another working directory."""
        return self.root if self.is_local else self.location

    def full(self, path: str) -> str:
        """Joins a path to the root."""
        return f"{self.root}/{path}" if path else self.root

    def retrying(self, path: str, action: Callable[[], T]) -> T:
        """Calls `action`, and tries it again after a transient fault of object storage.

        Wrap the whole of any work on a stream from `create` in this, since such a stream cannot go on after a fault.
        """
        if self.is_local or not self._should_retry:
            return action()
        return retrying(f"{self}/{path}", action)

    @contextmanager
    def afterwards(self, tidy: Callable[["Folder"], None]) -> Iterator[None]:
        """Calls `tidy` on this folder when the block ends, whether or not the block fails.

        After a failure `tidy` gets no retries, which would hold up the report or a Ctrl-C for minutes.
        """
        try:
            yield
        except BaseException:
            with suppress(OSError):  # The first error says more, and the next build sweeps up what is left.
                tidy(self.without_retries())
            raise
        tidy(self)

    def without_retries(self) -> "Folder":
        """Returns the same folder without retries, so that the first fault is an error."""
        other = copy.copy(self)
        other._should_retry = False
        return other

    def exists(self, path: str) -> bool:
        """Says whether there is a file or a folder at this path."""
        info = self.retrying(path, lambda: self._fs.get_file_info(self.full(path)))
        return info.type != fs.FileType.NotFound

    def list(self, path: str = "", *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """Lists all files below a folder, by their path from the root.

        Without `recursive`, it lists both the files and the folders that lie directly in that folder.
        """
        selector = fs.FileSelector(self.full(path), allow_not_found=True, recursive=recursive)
        entries = {}
        for info in self.retrying(path, lambda: self._fs.get_file_info(selector)):
            if info.is_file or not recursive:
                entries[info.path.removeprefix(f"{self.root}/")] = info
        return entries

    def open(self, path: str) -> Stream:
        """Opens a file to be read from its start."""
        file = self._open_input_file(path)
        if self.is_local:
            return file
        # Each read from object storage is a request, so it reads large blocks.
        return io.BufferedReader(_RangeReader(self, path, file), _BLOCK)

    def read(self, path: str) -> bytes:
        """Reads a whole file."""
        with self._open_input_file(path) as file:
            return self.retrying(path, lambda: file.read_at(file.size(), 0))

    def download(self, path: str, into: Path) -> Path:
        """Copies a file somewhere below `into`, and returns the copy's path.

        It continues from whatever an earlier try left there.
        """
        target = into / posixpath.basename(path)

        def fetch() -> None:
            try:
                source = self._fs.open_input_file(self.full(path))
            except FileNotFoundError:
                raise MissingFile(f"{self}/{path} is missing") from None
            with source, target.open("ab") as sink:
                source.seek(min(sink.tell(), source.size()))
                shutil.copyfileobj(source, sink, _BLOCK)

        # Local folders are retried too: one that is read through a cache is on a network.
        retrying(f"{self}/{path}", fetch)
        return target

    @contextmanager
    def on_disk(self, path: str) -> Iterator[Path]:
        """Gives a local path to a file: its own if it has one, or else that of a temporary copy."""
        if self.is_local:
            yield Path(self.full(path))
            return
        with tempfile.TemporaryDirectory(prefix="evoscene-") as scratch:
            yield self.download(path, Path(scratch))

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        """Opens a new file for writing. It gets its name only when the block ends without an error."""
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
                self.without_retries().remove(partial)
            raise

    def write(self, path: str, data: bytes) -> None:
        """Writes a whole file, in place of any that has this path."""

        def write_once() -> None:
            with self.create(path) as stream:
                stream.write(data)

        self.retrying(path, write_once)

    def move(self, path: str, to: str) -> None:
        """Gives a file another path."""
        self._make_parent(to)
        if self.is_local:
            self._fs.move(self.full(path), self.full(to))
            return
        # Each half can be repeated. A whole move cannot, once it has removed its source.
        self.retrying(to, lambda: self._fs.copy_file(self.full(path), self.full(to)))
        self.remove(path)

    def remove(self, path: str) -> None:
        """Removes a file, if it exists."""
        with suppress(FileNotFoundError):
            self.retrying(path, lambda: self._fs.delete_file(self.full(path)))

    def remove_tree(self, path: str) -> None:
        """Removes a folder and all that is in it, if it exists."""
        with suppress(FileNotFoundError):
            self.retrying(path, lambda: self._fs.delete_dir(self.full(path)))

    def _open_input_file(self, path: str) -> pa.NativeFile:
        return self.retrying(path, lambda: self._fs.open_input_file(self.full(path)))

    def _make_parent(self, path: str) -> None:
        if self.is_local:  # Object storage has no folders.
            self._fs.create_dir(posixpath.dirname(self.full(path)))


class _RangeReader(io.RawIOBase):
    """Reads by position, so that a fault costs one block and not the whole stream."""

    def __init__(self, folder: Folder, path: str, file: pa.NativeFile) -> None:
        self.folder = folder
        self.path = path
        self.file = file
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.folder.retrying(self.path, lambda: self.file.read_at(len(buffer), self.position))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


class HubFolder(Folder):
    """Reads the files of a Hub dataset, at one commit.

    It fetches only whole files, because the Hub counts each range against a limit on requests.
    """

    def __init__(self, location: str) -> None:
        self.hub = HubPath.parse(location).pinned()
        self.location = str(self.hub)
        self.root = self.location
        self._fs = None

    def exists(self, path: str) -> bool:
        """Says whether there is a file at this path, by fetching it into the Hub's own cache."""
        try:
            self.hub.download(self._in_repo(path))
        except MissingFile:
            return False
        return True

    def list(self, path: str = "", *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """Lists all files below a folder, from one listing of the whole repository."""
        prefix = f"{path}/" if path else ""
        return {name: info for name, info in self._files.items() if name.startswith(prefix)}

    def open(self, path: str) -> Stream:
        """Downloads a file, and opens the copy."""
        with self.on_disk(path) as local_copy:
            return pa.OSFile(str(local_copy))  # An open file outlives its name.

    def read(self, path: str) -> bytes:
        """Reads a whole file through the Hub's own cache."""
        return self.hub.download(self._in_repo(path)).read_bytes()

    def download(self, path: str, into: Path) -> Path:
        """Copies a file somewhere below `into`, and returns the copy's path."""
        return self.hub.download(self._in_repo(path), into)

    @cached_property
    def _files(self) -> dict[str, fs.FileInfo]:
        prefix = self._in_repo("")
        files = {}
        for path_in_repo, file in self.hub.files().items():
            if path_in_repo.startswith(prefix):
                path = path_in_repo.removeprefix(prefix)
                files[path] = fs.FileInfo(path, fs.FileType.File, size=file.size)
        return files

    def __getstate__(self) -> dict:
        state = dict(vars(self))
        state.pop("_files", None)  # Arrow's entries do not pickle.
        return state

    def _in_repo(self, path: str) -> str:
        return posixpath.join(self.hub.path, path)
