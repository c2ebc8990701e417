"""`verify`: reads every byte of a store, and with `--repair` sets damaged files aside for the next build."""

from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import xxhash
from tqdm import tqdm

from evoscene_pipeline.output import state
from evoscene_pipeline.utils.parallel import cpu_count, map_ahead
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, MANIFEST, SPARE_MANIFEST, WORKSPACE, Manifest, Shard
from evoscene_schemas.reader.index import Index
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.reader.validate import known_columns, read_manifest
from evoscene_schemas.storage.checked import DamagedFile, read_checked
from evoscene_schemas.storage.folder import Folder, open_folder
from evoscene_schemas.text import listing, readable_size
from evoscene_schemas.writer.receipts import PLAN
from evoscene_schemas.writer.shards import write_receipt_again

SET_ASIDE = f"{WORKSPACE}/damaged"  # Damaged files are kept until a build has replaced them, in case it cannot.
MAX_THREADS = 16


@dataclass(frozen=True)
class Damage:
    """A damaged file, and what is wrong with it."""

    path: str
    cause: str


@dataclass(frozen=True)
class _TarToCheck:
    shard: Shard
    column: str
    size_on_disk: int | None  # None if the file is missing.
    index: Index | None  # None if no sound part of the index describes this tar.

    @property
    def expected_size(self) -> int:
        return self.shard.tars[self.column].size


def verify(location: str, columns: Sequence[str] = ()) -> str:
    """Checks a store, or some of its columns. Returns a message if it is whole, and raises an error if not."""
    folder = open_folder(location)
    manifest = _only_columns(folder, read_manifest(folder), columns)
    damage = []
    if folder.exists(SPARE_MANIFEST) and not _read_if_sound(folder, SPARE_MANIFEST):
        damage.append(Damage(SPARE_MANIFEST, "does not match its checksum"))
    damage += _find_damage(folder, manifest, compare_with_index=True)
    if damage:
        raise EvoSceneError(f"{_describe(folder, damage)}\nRun `verify --repair`, and then the command that built it.")

    size = readable_size(sum(file.size for _, file in manifest.files()))
    message = f"{folder} is whole: {len(manifest.shards)} shards of {', '.join(manifest.all_columns)}, {size}."
    if folder.exists(PLAN):
        message += " A build that adds to it has not finished."
    return message


def repair(location: str, columns: Sequence[str] = ()) -> str:
    """Restores a lost manifest, and moves damaged files aside so that the next build writes them again.

    Returns a message if nothing needs building again, and raises an error that lists the files otherwise.
    """
    folder = Folder(location)
    restored = _restore_manifest(folder)
    if not folder.exists(PLAN):
        read_manifest(folder)  # Refuses a folder that is no store, before the lock is written into it.
    with state.writing(folder):
        damage = _set_damage_aside(folder, columns)
    if damage:
        raise EvoSceneError(
            f"{_describe(folder, damage)}\nMarked. Run the command that built it, which redoes just those."
        )
    message = f"Nothing in {folder} needs building again."
    return f"Restored {restored}. {message}" if restored else message


def _set_damage_aside(folder: Folder, columns: Sequence[str]) -> list[Damage]:
    # An unfinished build's own tars count too, and may have replaced some of the manifest's.
    is_unfinished = folder.exists(PLAN)
    plan = state.load_plan(folder) if is_unfinished else read_manifest(folder)
    if plan is None:
        return []
    damage = _find_damage(folder, _only_columns(folder, plan, columns), compare_with_index=not is_unfinished)
    damaged_paths = {file.path for file in damage}
    for path in damaged_paths:
        if folder.exists(path):
            folder.move(path, f"{SET_ASIDE}/{path}")
    _replace_lost_index(folder, plan, damaged_paths)
    return damage


def _describe(folder: Folder, damage: Sequence[Damage]) -> str:
    lines = [f"  {file.path} {file.cause}" for file in damage]
    return "\n".join([f"{folder} is damaged:", *lines])


def _only_columns(folder: Folder, manifest: Manifest, columns: Sequence[str]) -> Manifest:
    if not columns:
        return manifest
    return manifest.with_columns(known_columns(folder, manifest, columns))


def _find_damage(folder: Folder, manifest: Manifest, compare_with_index: bool) -> list[Damage]:
    """Checks every part of the index, and then every tar."""
    sizes = state.file_sizes(folder)
    damage = []
    sound_parts = []
    for part in manifest.index:
        try:
            read_checked(folder, part.path, part)
        except DamagedFile:
            cause = "does not match its checksum" if part.path in sizes else "is missing"
            damage.append(Damage(part.path, cause))
        else:
            sound_parts.append(part)

    index = Index(folder, manifest) if compare_with_index else None
    tars = _list_tars(manifest, sizes, index, state.indexed_tars(sound_parts))
    return damage + _check_tars(folder, tars)


def _list_tars(
    manifest: Manifest, sizes: Mapping[str, int], index: Index | None, indexed: Set[tuple[str, int]]
) -> list[_TarToCheck]:
    tars = []
    for column in manifest.all_columns:
        for shard in manifest.shards:
            if column in shard.tars:
                sound_index = index if (column, shard.number) in indexed else None
                tars.append(_TarToCheck(shard, column, sizes.get(shard.path(column)), sound_index))
    return tars


def _check_tars(folder: Folder, tars: Sequence[_TarToCheck]) -> list[Damage]:
    total_bytes = sum(tar.expected_size for tar in tars)
    threads = min(cpu_count(), MAX_THREADS)
    damage = []
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(desc="verifying", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar,
    ):
        causes = map_ahead(pool, partial(_check_tar, folder), tars, 2 * threads)
        for tar, cause in zip(tars, causes, strict=True):
            bar.update(tar.expected_size)
            if cause:
                episodes = [piece.episode for piece in tar.shard.pieces]
                damage.append(Damage(tar.shard.path(tar.column), f"{cause} ({listing(episodes)})"))
    return damage


def _check_tar(folder: Folder, tar: _TarToCheck) -> str | None:
    """Says what is wrong with a tar, if anything is."""
    if tar.size_on_disk is None:
        return "is missing"
    if tar.size_on_disk != tar.expected_size:
        return f"has {tar.size_on_disk} bytes and should have {tar.expected_size}"
    checksums = []
    try:
        for record in read_records(folder, tar.shard, tar.column):
            checksums.append([xxhash.xxh3_64_intdigest(member) for member in record.values()])
    except DamagedFile:
        return "does not match its checksum"
    if tar.index and checksums != tar.index.checksums(tar.column, tar.shard).tolist():
        return "does not match the index"
    return None


def _read_if_sound(folder: Folder, manifest_path: str) -> bytes | None:
    """Returns the bytes of a manifest, or None if it is missing or damaged."""
    try:
        data = folder.read(manifest_path)
        Manifest.from_bytes(data, manifest_path)
    except (EvoSceneError, FileNotFoundError):
        return None
    return data


def _restore_manifest(folder: Folder) -> str | None:
    """Restores either copy of the manifest from the other, and returns the path that it restored."""
    for path, other_path in ((MANIFEST, SPARE_MANIFEST), (SPARE_MANIFEST, MANIFEST)):
        if _read_if_sound(folder, path):
            continue
        data = _read_if_sound(folder, other_path)
        if data and not folder.exists(PLAN):
            with state.writing(folder):
                folder.write(path, data)
            return path
    return None


def _replace_lost_index(folder: Folder, plan: Manifest, damaged_paths: Set[str]) -> None:
    """Writes new receipts for the teachers' sound tars whose part of the index is lost, so they need no new run.

    The frames' index also holds the source's columns, so only a build can make that again.
    """
    lost_parts = [part for part in plan.index if part.path in damaged_paths]
    unindexed = state.indexed_tars(lost_parts)
    for shard in plan.shards:
        for column in shard.tars.keys() - {FRAMES}:
            if (column, shard.number) in unindexed and shard.path(column) not in damaged_paths:
                write_receipt_again(folder, plan, shard, column)
