"""Lets a store be the SOURCE of a build, by copying it. Its frames are all that a new teacher needs."""

import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from evoscene_pipeline.output import state
from evoscene_pipeline.sources import hub
from evoscene_pipeline.utils.parallel import map_ahead
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, WORKSPACE, File, Manifest
from evoscene_schemas.reader.validate import read_manifest
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, open_folder
from evoscene_schemas.writer.commit import write_manifest
from evoscene_schemas.writer.receipts import PLAN

COPIES_AT_ONCE = 4
COPY_BLOCK_BYTES = 8 << 20


def split_sources(sources: Sequence[str]) -> tuple[Folder | None, tuple[str, ...]]:
    """Returns the store among the sources, if there is one, and the other sources."""
    folders = {}
    for source in sources:
        if _can_be_opened(source):
            folders[source] = open_folder(hub.address(source) or source)
    stores = {source: folder for source, folder in folders.items() if state.is_store(folder)}
    if not stores:
        return None, tuple(sources)

    first, *others = stores.values()
    if any(other.address != first.address for other in others):
        raise EvoSceneError("Stores are not merged. Give them all to evoscene-train, which mixes them.")
    return first, tuple(source for source in sources if source not in stores)


def _can_be_opened(source: str) -> bool:
    """Says no for a glob, and for a Hub dataset while the Hub is offline."""
    if "*" in source:
        return False
    return not (hub.address(source) and hub.is_offline())


def read_available_manifest(store: Folder) -> Manifest:
    """Reads a store's manifest, without the teachers whose tars are all absent, as in a partial download."""
    manifest = read_manifest(store)
    files = store.list()
    columns = []
    for column in manifest.columns:
        if any(shard.path(column) in files for shard in manifest.shards):
            columns.append(column)
    return manifest.with_columns(columns)


def copy_store(source: Folder, destination: Folder) -> None:
    """Makes `destination` a copy of a store, unless it is one already. On one disk the copy is only hard links."""
    if source.address == destination.address:
        return
    manifest = read_available_manifest(source)
    existing = state.load_plan(destination)
    if existing:
        if not _has_all_frames(existing, manifest):
            raise EvoSceneError(f"{destination} holds other frames than {source}. Give a new or empty folder as --out.")
        return

    destination.write(f"{WORKSPACE}/copying", b"")  # Marks the folder as ours, should the copy be interrupted.
    files = _files_to_copy(manifest, destination)
    with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
        copies = map_ahead(pool, partial(_copy_file, source, destination), files, 2 * COPIES_AT_ONCE)
        list(tqdm(copies, desc="copying", total=len(files), leave=False, unit="file", disable=None))
    destination.remove(PLAN)  # A build that finished nothing may have left one.
    write_manifest(destination, manifest)


def _has_all_frames(copy: Manifest, original: Manifest) -> bool:
    checksums = {shard.tars[FRAMES].sha256 for shard in copy.shards if FRAMES in shard.tars}
    return all(shard.tars[FRAMES].sha256 in checksums for shard in original.shards)


def _files_to_copy(manifest: Manifest, destination: Folder) -> list[tuple[str, File]]:
    """Lists the manifest's files, except those that an interrupted copy has finished."""
    present = destination.list()
    files = []
    for path, expected in manifest.files():
        if path in present:
            with destination.on_disk(path) as local:
                if _sha256(local) == expected.sha256:
                    continue
        files.append((path, expected))
    return files


def _copy_file(source: Folder, destination: Folder, entry: tuple[str, File]) -> None:
    path, expected = entry
    if source.is_local and destination.is_local:
        # A hard link is safe, because a store replaces files and never writes into one.
        target = Path(destination.full(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Across disks, the file is copied below.
            target.hardlink_to(Path(source.full(path)).resolve(strict=True))
            return
    try:
        with source.on_disk(path) as local:
            if _sha256(local) != expected.sha256:
                raise damaged(source, path, "does not match its checksum")
            destination.retrying(path, partial(_write_file, destination, path, local))
    except FileNotFoundError:
        raise damaged(source, path, "is missing") from None


def _write_file(destination: Folder, path: str, local: Path) -> None:
    with local.open("rb") as file, destination.create(path) as copy:
        shutil.copyfileobj(file, copy, COPY_BLOCK_BYTES)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
