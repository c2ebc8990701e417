"""`verify`: reads every byte of a store, and with `--repair` sets damaged files aside for the next build."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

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

SET_ASIDE = f"{WORKSPACE}/damaged"  # Kept until a build has replaced them, in case it cannot.


@dataclass(frozen=True)
class Damage:
    path: str
    cause: str


def verify(location: str, columns: Sequence[str] = ()) -> str:
    folder = open_folder(location)
    manifest = _chosen(folder, read_manifest(folder), columns)
    if found := [*_check_spare(folder), *_check(folder, manifest)]:
        raise EvoSceneError(f"{_report(folder, found)}\nRun `verify --repair`, and then the command that built it.")
    note = " A build that adds to it has not finished." if folder.exists(PLAN) else ""
    size = readable_size(sum(file.size for _, file in manifest.files()))
    return f"{folder} is whole: {len(manifest.shards)} shards of {', '.join(manifest.all_columns)}, {size}.{note}"


def repair(location: str, columns: Sequence[str] = ()) -> str:
    folder = Folder(location)
    mended = _mend_manifest(folder)
    if not folder.exists(PLAN):
        read_manifest(folder)
    with state.writing(folder):
        # An unfinished build's own tars count too, and may have replaced some of the manifest's.
        plan = state.load_plan(folder) if folder.exists(PLAN) else read_manifest(folder)
        found = list(_check(folder, _chosen(folder, plan, columns), is_plan=folder.exists(PLAN))) if plan else []
        paths = {damage.path for damage in found}
        for path in filter(folder.exists, paths):
            folder.move(path, f"{SET_ASIDE}/{path}")
        if plan:
            _index_again(folder, plan, paths)
    if found:
        raise EvoSceneError(
            f"{_report(folder, found)}\nMarked. Run the command that built it, which redoes just those."
        )
    return f"{f'Restored {mended}. ' if mended else ''}Nothing in {folder} needs building again."


def _report(folder: Folder, found: Sequence[Damage]) -> str:
    return "\n".join([f"{folder} is damaged:", *(f"  {damage.path} {damage.cause}" for damage in found)])


def _chosen(folder: Folder, manifest: Manifest, columns: Sequence[str]) -> Manifest:
    return manifest.with_columns(known_columns(folder, manifest, columns)) if columns else manifest


def _check(folder: Folder, manifest: Manifest, is_plan: bool = False) -> Iterator[Damage]:
    sizes, indexed = {path: info.size for path, info in folder.list().items()}, set()
    for part in manifest.index:
        try:
            read_checked(folder, part.path, part)
            indexed |= {(part.column, number) for number in part.shards}
        except DamagedFile:
            yield Damage(part.path, "does not match its checksum" if part.path in sizes else "is missing")

    index = None if is_plan else Index(folder, manifest)
    tars = [(shard, column) for column in manifest.all_columns for shard in manifest.shards if column in shard.tars]
    work = ((s, c, sizes.get(s.path(c)), index if (c, s.number) in indexed else None) for s, c in tars)
    total, threads = sum(shard.tars[column].size for shard, column in tars), min(cpu_count(), 16)
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(desc="verifying", total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar,
    ):
        causes = map_ahead(pool, lambda job: _check_tar(folder, *job), work, 2 * threads)
        for (shard, column), cause in zip(tars, causes, strict=True):
            bar.update(shard.tars[column].size)
            if cause:
                yield Damage(shard.path(column), f"{cause} ({listing([piece.episode for piece in shard.pieces])})")


def _check_tar(folder: Folder, shard: Shard, column: str, size: int | None, index: Index | None) -> str | None:
    if size != (expected := shard.tars[column].size):
        return "is missing" if size is None else f"has {size} bytes and should have {expected}"
    try:
        found = [list(map(xxhash.xxh3_64_intdigest, r.values())) for r in read_records(folder, shard, column)]
    except DamagedFile:
        return "does not match its checksum"
    return "does not match the index" if index and found != index.checksums(column, shard).tolist() else None


def _readable(folder: Folder, path: str) -> bytes | None:
    with suppress(EvoSceneError, FileNotFoundError):
        Manifest.from_bytes(data := folder.read(path), path)
        return data
    return None


def _check_spare(folder: Folder) -> Iterator[Damage]:
    if folder.exists(SPARE_MANIFEST) and not _readable(folder, SPARE_MANIFEST):
        yield Damage(SPARE_MANIFEST, "does not match its checksum")


def _mend_manifest(folder: Folder) -> str | None:
    """Each of the two copies can stand in for the other."""
    for path, other in ((MANIFEST, SPARE_MANIFEST), (SPARE_MANIFEST, MANIFEST)):
        if not _readable(folder, path) and (data := _readable(folder, other)) and not folder.exists(PLAN):
            with state.writing(folder):
                folder.write(path, data)
            return path
    return None


def _index_again(folder: Folder, plan: Manifest, lost: set[str]) -> None:
    """The frames' index also holds the source's columns, so only a build can make that again."""
    numbers = {(part.column, number) for part in plan.index if part.path in lost for number in part.shards}
    for shard in plan.shards:
        for column in shard.tars.keys() - {FRAMES}:
            if (column, shard.number) in numbers and shard.path(column) not in lost:
                write_receipt_again(folder, plan, shard, column)
