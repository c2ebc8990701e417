"""Zip and tar archives, unpacked into a scratch folder because video and HDF5 need random access."""

import re
import shutil
import stat
import sys
import tarfile
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

import xxhash

from evoscene_pipeline.sources.recording import BadInput, Place, reading
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError

# Episodes are already compressed, so real archives grow by far less.
FREE_BYTES, MAX_GROWTH = 1 << 30, 100
MAX_MEMBERS = 2_000_000
_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
_EPISODE_FILES = (".hdf5", ".h5", ".parquet", ".json", ".jsonl")
_BLOCK = 1 << 20


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link_to: str | None = None  # Tar stores a second name of one file as a link to the first.


def is_archive(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name)) and not path.is_dir()


def stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def fingerprint(archive: Place, selection: Selection) -> str:
    """Zip and gzip both end with checksums of their contents, so the two ends stand for the whole."""
    path, name = archive.path, archive.label.parts[-2:]  # RoboTwin's task is only in the folder's name.
    with reading(path), path.open("rb") as file:
        size, head = path.stat().st_size, file.read(_BLOCK)
        file.seek(max(size - _BLOCK, 0))
        # A plain tar has no such checksums.
        changed = path.stat().st_mtime_ns if path.suffix.lower() == ".tar" else 0
        return xxhash.xxh3_128_hexdigest(head + file.read() + f"{name} {size} {changed} {selection}".encode())


def unpack(archive: Place, target: Path, selection: Selection) -> Place | None:
    """None if it holds only episodes that were not asked for.

    `target` appears whole or not at all, and is kept for the next try at the same build.
    """
    if not target.exists():
        partial_folder = target.with_name(f"{uuid.uuid4().hex}.partial")
        partial_folder.mkdir(parents=True)
        try:
            with reading(archive.path):
                names = _extract(archive.path, partial_folder, selection)
            if selection.leaves_no_episode(names):
                return None
            partial_folder.rename(target)
        finally:
            shutil.rmtree(partial_folder, ignore_errors=True)
    # The names that its contents would have if the user had unpacked it in place.
    place = Place(target, archive.label.with_name(stem(archive.label.name)))
    inside = [path.name for path in target.iterdir()]
    return Place(target / inside[0], place.label) if inside == [place.label.name] else place


def compare(archive: Path, folder: Path) -> tuple[list[str], list[str]]:
    """The files with rows or texts that only the archive has, and those that only its unpacked folder has."""

    def matters(path: PurePosixPath) -> bool:
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
        return path.suffix.lower() in _EPISODE_FILES and not is_hidden

    with reading(archive):
        names = [_inside(archive, member.name) for member in _members(archive, limit=sys.maxsize)]
    walked = (top / name for top, _, files in folder.walk(follow_symlinks=True) for name in files)
    unpacked = set(filter(matters, (PurePosixPath(path.relative_to(folder)) for path in walked)))
    packed = set(filter(matters, names))
    # It was unpacked either into the folder or beside it.
    below = {name.relative_to(folder.name) for name in packed if name.is_relative_to(folder.name)}
    packed = below if len(below & unpacked) > len(packed & unpacked) else packed
    return sorted(map(str, packed - unpacked)), sorted(map(str, unpacked - packed))


def _extract(path: Path, folder: Path, selection: Selection) -> list[PurePosixPath]:
    """Gives the names of all its files, also of those that it left out."""
    limit, total, names = FREE_BYTES + MAX_GROWTH * path.stat().st_size, 0, []
    for count, member in enumerate(_members(path, limit)):
        name, total = _inside(path, member.name), total + member.size
        _check_total(path, count, total, limit)
        names.append(name)
        if name.name.startswith("._") or "__MACOSX" in name.parts or not selection.may_need(name):
            continue
        if member.size + _BLOCK > shutil.disk_usage(folder).free:
            raise EvoSceneError(f"There is no room in {folder.parent} to unpack {path}. Free some, or set --scratch.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if member.link_to and (first := folder / _inside(path, member.link_to)).is_file():
            (folder / name).hardlink_to(first)
        elif source := member.open():
            with source, (folder / name).open("wb") as copy:
                shutil.copyfileobj(source, copy, _BLOCK)
    return names


def _inside(path: Path, name: str) -> PurePosixPath:
    member = PurePosixPath(name.replace("\\", "/"))
    if member.is_absolute() or ".." in member.parts:
        raise BadInput(f"{path} has a member that points outside its folder: {name!r}")
    return member


def _check_total(path: Path, count: int, total: int, limit: int) -> None:
    if total > limit or count > MAX_MEMBERS:
        raise BadInput(
            f"{path} unpacks to more than the limit: 1 GiB plus {MAX_GROWTH} times its own size, in at most "
            f"{MAX_MEMBERS:,} files. If you trust it, unpack it yourself and give the folder"
        )


def _members(path: Path, limit: int) -> Iterator[_Member]:
    """Only files: folders follow from their names, and a symbolic link could lead anywhere."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            entries = zipped.infolist()
            _check_total(path, len(entries), sum(entry.file_size for entry in entries), limit)
            for entry in entries:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise _special(path, entry.filename)
                if not entry.is_dir():
                    yield _Member(entry.filename, entry.file_size, partial(zipped.open, entry))
        return
    with tarfile.open(path) as tar:
        for info in tar:
            if info.isfile() or info.islnk():
                yield _Member(info.name, info.size, partial(tar.extractfile, info), info.linkname or None)
            elif not info.isdir():
                raise _special(path, info.name)
        while tar.fileobj and tar.fileobj.read(_BLOCK):  # gzip checks its checksum only at the very end.
            pass


def _special(path: Path, name: str) -> BadInput:
    return BadInput(f"{path} holds a link or a device, which could point outside its folder: {name!r}")
