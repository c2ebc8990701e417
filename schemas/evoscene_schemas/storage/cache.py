"""Keeps whole tars of remote or slow stores on a local disk, within a size limit.

All processes that name one folder share it. Files are named by their checksum and checked when they arrive. The
least recently used go first, which is safe at any moment, because a file that is open outlives its name.

    tars/SHA256             A whole file.
    partial/SHA256.SIZE/    A download. Its name reserves its room.
    locks/SHA256            Held by the process that downloads that file.
    locks/all               Held while files are added or removed.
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
_SHA256_GLOB = "[0-9a-f]" * 64


def default_cache_folder() -> Path:
    """Returns the folder that EVOSCENE_CACHE names, or else ~/.cache/evoscene."""
    return Path(os.environ.get("EVOSCENE_CACHE") or "~/.cache/evoscene").expanduser()


@dataclass(frozen=True)
class Cache:
    """Keeps local copies of tars in `folder`, up to `gigabytes` in all."""

    folder: Path = field(default_factory=default_cache_folder)
    gigabytes: float = DEFAULT_GIGABYTES

    @property
    def limit(self) -> int:
        """The size limit in bytes."""
        return int(self.gigabytes * 1e9)

    def open(self, source: Folder, path: str, expected: File) -> int:
        """Opens the local copy of a file, and fetches it first if need be.

        Returns a file descriptor, which the caller closes.
        """
        with suppress(FileNotFoundError):
            return self._open_copy(expected)
        for _ in range(VANISHED_TRIES):
            with suppress(FileNotFoundError), self._lock(expected.sha256):
                with suppress(FileNotFoundError):  # Another process may have fetched it meanwhile.
                    return self._open_copy(expected)
                return self._fetch(source, path, expected)
        raise EvoSceneError(
            f"The copy of {source}/{path} keeps vanishing from the cache {self.folder}. Stop whatever clears that "
            "folder, or move the cache."
        )

    def keep(self, expected: File) -> bool:
        """Marks a file as just used, and says whether it is here."""
        try:
            now = time.time_ns()  # The kernel's own stamps are too coarse to order files by.
            os.utime(self._copy_path(expected), ns=(now, now))
        except FileNotFoundError:
            return False
        return True

    def forget(self, expected: File) -> None:
        """Removes the copy of a file, so that the next `open` fetches it again."""
        with self._lock("all"):
            self._copy_path(expected).unlink(missing_ok=True)

    def _copy_path(self, expected: File) -> Path:
        return Path(self.folder, "tars", expected.sha256)

    def _lock(self, name: str) -> FileLock:
        return FileLock(Path(self.folder, "locks", name))

    def _open_copy(self, expected: File) -> int:
        self.keep(expected)
        return os.open(self._copy_path(expected), os.O_RDONLY)

    def _fetch(self, source: Folder, path: str, expected: File) -> int:
        if expected.size > self.limit:
            raise EvoSceneError(
                f"{source}/{path} has {expected.size / 1e9:.3g} GB, and the cache holds {self.gigabytes:g}. Enlarge it."
            )
        # After a kill this folder stays, and a download from S3 or a folder continues in it.
        partial = Path(self.folder, "partial", f"{expected.sha256}.{expected.size}")
        for _ in range(DOWNLOAD_TRIES):
            while not self._reserve(partial, expected.size):
                time.sleep(0.05)
            try:
                copy = source.download(path, partial)
            except MissingFile:
                raise damaged(source, path, "is missing") from None
            with copy.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            with self._lock("all"):
                if sha256 == expected.sha256:
                    copy.rename(self._copy_path(expected))
                    shutil.rmtree(partial)
                    return self._open_copy(expected)  # Under the lock, so that nobody removes it first.
                shutil.rmtree(partial)
        raise damaged(source, path, "does not match its checksum")

    def _reserve(self, partial: Path, size: int) -> bool:
        """Makes room for a download, and creates its folder. Returns False while other downloads hold the room."""
        with self._lock("all"):
            tar_folder = Path(self.folder, "tars")
            tar_folder.mkdir(exist_ok=True)
            downloads = Path(self.folder).glob(f"partial/{_SHA256_GLOB}.*")
            other_downloads = [path for path in downloads if path != partial]
            tars = {path: path.stat() for path in tar_folder.glob(_SHA256_GLOB)}

            reserved = size + sum(_reserved_bytes(path) for path in other_downloads)
            used = sum(stat.st_size for stat in tars.values())
            capacity = min(self.limit, used + shutil.disk_usage(tar_folder).free)
            if reserved + used > capacity:
                reserved -= self._remove_abandoned(other_downloads)
            if reserved > capacity:  # Removing every tar would not be enough.
                if reserved == size:
                    raise EvoSceneError(f"The disk of the cache {self.folder} is full. Free it, or move the cache.")
                return False
            _remove_least_recently_used(tars, bytes_to_free=reserved + used - capacity)
            partial.mkdir(parents=True, exist_ok=True)
            return True

    def _remove_abandoned(self, downloads: list[Path]) -> int:
        """Removes the downloads whose process is gone, and returns the bytes that they had reserved."""
        freed = 0
        for path in downloads:
            # A live process holds the lock of its download.
            with suppress(Timeout), self._lock(path.stem).acquire(timeout=0):
                shutil.rmtree(path)
                freed += _reserved_bytes(path)
        return freed


def _reserved_bytes(download: Path) -> int:
    return int(download.suffix.removeprefix("."))


def _remove_least_recently_used(tars: dict[Path, os.stat_result], bytes_to_free: int) -> None:
    for path in sorted(tars, key=lambda path: tars[path].st_mtime_ns):
        if bytes_to_free <= 0:
            return
        path.unlink(missing_ok=True)
        bytes_to_free -= tars[path].st_size
