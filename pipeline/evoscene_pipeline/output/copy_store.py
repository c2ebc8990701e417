"""A store as the SOURCE of a build: its frames are all that a new teacher needs."""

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
from evoscene_schemas.format.manifest import FRAMES, MANIFEST, WORKSPACE, File, Manifest
from evoscene_schemas.reader.validate import read_manifest
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, open_folder
from evoscene_schemas.writer.receipts import PLAN, write_manifest

COPIES_AT_ONCE = 4


def split_sources(sources: Sequence[str]) -> tuple[Folder | None, tuple[str, ...]]:
    """The store among the sources, if there is one, and the others."""
    reachable = [source for source in sources if "*" not in source and not (hub.address(source) and hub.is_offline())]
    folders = {source: open_folder(hub.address(source) or source) for source in reachable}
    stores = {source: folder for source, folder in folders.items() if _is_store(folder)}
    if len({folder.address for folder in stores.values()}) > 1:
        raise EvoSceneError("Stores are not merged. Give them all to evoscene-train, which mixes them.")
    return next(iter(stores.values()), None), tuple(source for source in sources if source not in stores)


def available(source: Folder) -> Manifest:
    """A partial download counts as a store with fewer teachers."""
    manifest, found = read_manifest(source), source.list()
    return manifest.with_columns([c for c in manifest.columns if any(s.path(c) in found for s in manifest.shards)])


def adopt(source: Folder, folder: Folder) -> None:
    """Makes `folder` a copy of the store, unless it is one already. On one disk the copy is only hard links."""
    if source.address == folder.address:
        return
    manifest = available(source)
    if existing := state.load_plan(folder):
        frames = {shard.tars[FRAMES].sha256 for shard in existing.shards if FRAMES in shard.tars}
        if any(shard.tars[FRAMES].sha256 not in frames for shard in manifest.shards):
            raise EvoSceneError(f"{folder} holds other frames than {source}. Give a new or empty folder as --out.")
        return
    folder.write(f"{WORKSPACE}/copying", b"")  # Marks the folder as ours, should the copy be interrupted.
    found = folder.list()
    files = [(path, file) for path, file in manifest.files() if path not in found or not _is_same(folder, path, file)]
    with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
        copies = map_ahead(pool, partial(_copy, source, folder), files, 2 * COPIES_AT_ONCE)
        list(tqdm(copies, "copying", len(files), leave=False, unit="file", disable=None))
    folder.remove(PLAN)  # Of a build that finished nothing.
    write_manifest(folder, manifest)


def _is_store(folder: Folder) -> bool:
    """Other datasets have a manifest.json too."""
    if folder.is_local and not Path(folder.root).is_dir():
        return False
    return folder.exists(MANIFEST) and b'"format_version"' in folder.read(MANIFEST)[:64] and bool(folder.list(FRAMES))


def _is_same(folder: Folder, path: str, expected: File) -> bool:
    with folder.on_disk(path) as local, local.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == expected.sha256


def _copy(source: Folder, folder: Folder, entry: tuple[str, File]) -> None:
    path, expected = entry
    if source.is_local and folder.is_local:
        target = Path(folder.full(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Across disks it is copied. A store replaces files, and never writes into one.
            target.hardlink_to(Path(source.full(path)).resolve(strict=True))
            return
    try:
        with source.on_disk(path) as local, local.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
                raise damaged(source, path, "does not match its checksum")
            folder.retrying(path, partial(_write, folder, path, local))
    except FileNotFoundError:
        raise damaged(source, path, "is missing") from None


def _write(folder: Folder, path: str, local: Path) -> None:
    with local.open("rb") as file, folder.create(path) as copy:
        shutil.copyfileobj(file, copy, 8 << 20)
