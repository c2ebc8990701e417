"""Unpacks zip and tar archives into a scratch folder, because video and HDF5 need random access.

The members are copied by hand, since `tarfile`'s own filter covers neither zip files nor size.
"""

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
from typing import IO, NamedTuple

import xxhash

from evoscene_pipeline.sources import ROW_FILE_SUFFIXES
from evoscene_pipeline.sources.recording import BadInput, Place, reading
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError

# An archive may unpack to FREE_BYTES plus MAX_GROWTH times its own size.
# Episodes are already compressed, so real archives grow by far less.
FREE_BYTES = 1 << 30
MAX_GROWTH = 100
MAX_MEMBERS = 2_000_000
_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
_BLOCK = 1 << 20


class Fingerprints(NamedTuple):
    """Recognises an archive in a later command."""

    unpacked: str  # Of the files that are unpacked. It names their scratch folder.
    stored: str  # Of the episodes that those files give. It is the manifest's `archive`.


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link_to: str | None = None  # Tar stores a second name of one file as a link to the first.


def is_archive(path: Path) -> bool:
    """Tells by its name whether a file is a zip or tar archive."""
    return bool(_SUFFIX.search(path.name)) and not path.is_dir()


def stem(name: str) -> str:
    """Removes an archive's suffix from a name: `pick.tar.gz` gives `pick`."""
    return _SUFFIX.sub("", name)


def is_hidden(name: str) -> bool:
    """Tells whether a file or folder is hidden, or is the clutter that macOS adds to an archive."""
    return name.startswith((".", "__MACOSX"))


def fingerprints(archive: Place, selection: Selection, options: str) -> Fingerprints:
    """Hashes an archive together with the episodes and the options that it is read with.

    Existing manifests hold these hashes, so the texts below must never change.
    """
    path = archive.path
    with reading(path), path.open("rb") as file:
        # Zip and gzip both end with checksums of their contents, so the two ends stand for the whole.
        size = path.stat().st_size
        head = file.read(_BLOCK)
        file.seek(max(size - _BLOCK, 0))
        tail = file.read()
        # A plain tar has no such checksums.
        modified = path.stat().st_mtime_ns if path.suffix.lower() == ".tar" else 0
        folder_and_name = archive.label.parts[-2:]  # RoboTwin's task is only in the folder's name.
        text = f"{folder_and_name} {size} {modified} Selection(spans={selection.spans})"
        unpacked = xxhash.xxh3_128_hexdigest(head + tail + text.encode())
    stored = xxhash.xxh3_128_hexdigest(f"{unpacked} {options}".encode())
    return Fingerprints(unpacked, stored)


def unpack(archive: Place, target: Path, selection: Selection) -> Place | None:
    """Unpacks the selected episodes into `target`, and returns where they lie.

    It returns None if the archive holds only episodes that were not asked for. `target` appears
    whole or not at all, and is kept for the next try at the same build.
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

    # The contents get the names that they would have if the user had unpacked the archive in place.
    label = archive.label.with_name(stem(archive.label.name))
    top_names = [path.name for path in target.iterdir()]
    if top_names == [label.name]:
        return Place(target / label.name, label)
    return Place(target, label)


def compare(archive: Path, folder: Path) -> tuple[list[str], list[str]]:
    """Lists the files with rows or texts that only the archive has, then those that only its folder has."""
    with reading(archive):
        members = _members(archive, limit=sys.maxsize)
        names = [_safe_name(archive, member.name) for member in members]
    packed = set(filter(_is_row_file, names))

    unpacked = set()
    for parent, _, file_names in folder.walk(follow_symlinks=True):
        for file_name in file_names:
            name = PurePosixPath((parent / file_name).relative_to(folder))
            if _is_row_file(name):
                unpacked.add(name)

    # The archive was unpacked either into the folder or beside it. The better match tells which.
    below_top = {name.relative_to(folder.name) for name in packed if name.is_relative_to(folder.name)}
    if len(below_top & unpacked) > len(packed & unpacked):
        packed = below_top
    return sorted(map(str, packed - unpacked)), sorted(map(str, unpacked - packed))


def _is_row_file(path: PurePosixPath) -> bool:
    return path.suffix.lower() in ROW_FILE_SUFFIXES and not any(map(is_hidden, path.parts))


def _extract(archive: Path, folder: Path, selection: Selection) -> list[PurePosixPath]:
    """Copies out the files that may be needed, and returns the names of all, also of the others."""
    limit = FREE_BYTES + MAX_GROWTH * archive.stat().st_size
    total_bytes = 0
    names = []
    for count, member in enumerate(_members(archive, limit)):
        name = _safe_name(archive, member.name)
        total_bytes += member.size
        _check_limits(archive, count, total_bytes, limit)
        names.append(name)
        is_from_macos = name.name.startswith("._") or "__MACOSX" in name.parts
        if not is_from_macos and selection.may_need(name):
            _extract_member(archive, member, folder, name)
    return names


def _extract_member(archive: Path, member: _Member, folder: Path, name: PurePosixPath) -> None:
    if member.size + _BLOCK > shutil.disk_usage(folder).free:
        raise EvoSceneError(f"There is no room in {folder.parent} to unpack {archive}. Free some, or set --scratch.")
    target = folder / name
    target.parent.mkdir(parents=True, exist_ok=True)
    if member.link_to:
        original = folder / _safe_name(archive, member.link_to)
        if original.is_file():
            target.hardlink_to(original)
            return
    source = member.open()
    if source:
        with source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _BLOCK)


def _safe_name(archive: Path, name: str) -> PurePosixPath:
    """Returns a member's name as a relative path that cannot leave the folder it is unpacked into."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise BadInput(f"{archive} has a member that points outside its folder: {name!r}")
    return path


def _check_limits(archive: Path, count: int, total_bytes: int, limit: int) -> None:
    if total_bytes > limit or count > MAX_MEMBERS:
        raise BadInput(
            f"{archive} unpacks to more than the limit: 1 GiB plus {MAX_GROWTH} times its own size, "
            f"in at most {MAX_MEMBERS:,} files. If you trust it, unpack it yourself and give the folder"
        )


def _members(archive: Path, limit: int) -> Iterator[_Member]:
    """Yields only files: folders follow from their names, and a symbolic link could lead anywhere."""
    if archive.suffix.lower() == ".zip":
        return _zip_members(archive, limit)
    return _tar_members(archive)


def _zip_members(archive: Path, limit: int) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zipped:
        infos = zipped.infolist()
        total_bytes = sum(info.file_size for info in infos)
        _check_limits(archive, len(infos), total_bytes, limit)
        for info in infos:
            unix_mode = info.external_attr >> 16
            if stat.S_ISLNK(unix_mode):
                raise _special_file_error(archive, info.filename)
            if not info.is_dir():
                yield _Member(info.filename, info.file_size, partial(zipped.open, info))


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as tar:
        for info in tar:
            if info.isfile() or info.islnk():
                yield _Member(info.name, info.size, partial(tar.extractfile, info), info.linkname or None)
            elif not info.isdir():
                raise _special_file_error(archive, info.name)
        # gzip checks its checksum only at the very end.
        while tar.fileobj and tar.fileobj.read(_BLOCK):
            pass


def _special_file_error(archive: Path, name: str) -> BadInput:
    return BadInput(f"{archive} holds a link or a device, which could point outside its folder: {name!r}")
