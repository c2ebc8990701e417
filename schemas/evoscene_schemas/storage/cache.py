"""Whole tars of remote or slow stores, kept on a local disk within a size limit.

All processes that name one folder share it. Files are named by their checksum and checked when they arrive. The
least recently used go first, which is safe at any moment, because a file that is open outlives its name.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import File
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.storage.hub import MissingFile

DEFAULT_GIGABYTES = 100.0
DOWNLOAD_TRIES = 2  # For a file that arrives whole but wrong.
VANISHED_TRIES = 3  # For a copy that something else removes while it arrives.
_HEX = "[0-9a-f]" * 64


def default_cache_folder() -> Path:
    return Path(os.environ.get("EVOSCENE_CACHE") or "~/.cache/evoscene").expanduser()


@dataclass(frozen=True)
class Cache:
    folder: Path = field(default_factory=default_cache_folder)
    gigabytes: float = DEFAULT_GIGABYTES

    @property
    def limit(self) -> int:
        return int(self.gigabytes * 1e9)

    def open(self, source: Folder, path: str, expected: File) -> int:
        """A file descriptor, which the caller closes."""
        with suppress(FileNotFoundError):
            return self._reuse(expected)
        for _ in range(VANISHED_TRIES):
            with suppress(FileNotFoundError), self._lock(expected.sha256):
                with suppress(FileNotFoundError):  # Another process may have fetched it meanwhile.
                    return self._reuse(expected)
                return self._fetch(source, path, expected)
        raise EvoSceneError(
            f"The copy of {source}/{path} keeps vanishing from the cache {self.folder}. Stop whatever clears that "
            "folder, or move the cache."
        )

    def keep(self, expected: File) -> bool:
        """Marks a file as just used, if it is here."""
        try:
            now = time.time_ns()  # The kernel's own stamps are too coarse to order files by.
            os.utime(self._file(expected), ns=(now, now))
        except FileNotFoundError:
            return False
        return True

    def forget(self, expected: File) -> None:
        with self._lock("all"):
            self._file(expected).unlink(missing_ok=True)

    def _file(self, expected: File) -> Path:
        return Path(self.folder, "tars", expected.sha256)

    def _lock(self, name: str) -> FileLock:
        return FileLock(Path(self.folder, "locks", name))

    def _reuse(self, expected: File) -> int:
        self.keep(expected)
        return os.open(self._file(expected), os.O_RDONLY)

    def _fetch(self, source: Folder, path: str, expected: File) -> int:
        if expected.size > self.limit:
            raise EvoSceneError(
                f"{source}/{path} has {expected.size / 1e9:.3g} GB, and the cache holds {self.gigabytes:g}. Enlarge it."
            )
        # Its name reserves the room. After a kill it stays, and a download from S3 or a folder continues.
        partial = Path(self.folder, "partial", f"{expected.sha256}.{expected.size}")
        for _ in range(DOWNLOAD_TRIES):
            while not self._reserve(partial, expected.size):
                time.sleep(0.05)
            try:
                copy = source.download(path, partial)
            except MissingFile:
                raise damaged(source, path, "is missing") from None
            with copy.open("rb") as file:
                is_whole = hashlib.file_digest(file, "sha256").hexdigest() == expected.sha256
            with self._lock("all"):
                if is_whole:
                    copy.rename(self._file(expected))
                shutil.rmtree(partial)
                if is_whole:
                    return self._reuse(expected)
        raise damaged(source, path, "does not match its checksum")

    def _reserve(self, partial: Path, size: int) -> bool:
        """False while other downloads hold the room."""
        with self._lock("all"):
            tars = Path(self.folder, "tars")
            tars.mkdir(exist_ok=True)
            others = [path for path in Path(self.folder).glob(f"partial/{_HEX}.*") if path != partial]
            stats = {path: path.stat() for path in tars.glob(_HEX)}
            reserved = size + sum(int(path.suffix[1:]) for path in others)
            held = sum(stat.st_size for stat in stats.values())
            room = min(self.limit, held + shutil.disk_usage(tars).free)
            for path in others if reserved + held > room else ():
                with suppress(Timeout), self._lock(path.stem).acquire(timeout=0):  # Only if its owner is gone.
                    shutil.rmtree(path)
                    reserved -= int(path.suffix[1:])
            if reserved > room:
                if reserved == size:
                    raise EvoSceneError(f"The disk of the cache {self.folder} is full. Free it, or move the cache.")
                return False
            for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
                if reserved + held > room:
                    path.unlink(missing_ok=True)
                    held -= stats[path].st_size
            partial.mkdir(parents=True, exist_ok=True)
            return True
