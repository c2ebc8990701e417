"""A store while it is being built: the lock, the saved plan, and what earlier runs have finished.

A plan is a manifest whose shards may still lack tars. A worker leaves a receipt for each tar that it finishes. At
the end, the build commits the receipts into the index and the manifest.
"""

from collections.abc import Generator, Iterable, Mapping, Set
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from evoscene_pipeline.output.lock import LOCK, locked
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import (
    FRAMES,
    MANIFEST,
    SPARE_MANIFEST,
    WORKSPACE,
    IndexPart,
    Manifest,
    Shard,
    Tar,
)
from evoscene_schemas.reader.validate import read_manifest
from evoscene_schemas.storage.folder import PARTIAL, Folder
from evoscene_schemas.writer.receipts import PLAN, RECEIPTS, read_receipt, receipt_path

_HARMLESS_ENTRIES = {"lost+found", ".DS_Store"}  # A folder with only these counts as empty.


def is_store(folder: Folder) -> bool:
    """Says whether a folder holds a committed store."""
    if folder.is_local and not Path(folder.root).is_dir():
        return False
    if not folder.exists(MANIFEST):
        return False
    if b'"format_version"' not in folder.read(MANIFEST)[:64]:
        return False  # Other datasets have a manifest.json too.
    return bool(folder.list(FRAMES))


def check_destination(folder: Folder) -> None:
    """Raises an error unless the folder is new, empty, a readable store, or a store that is being built."""
    if folder.is_local and Path(folder.root).is_file():
        raise EvoSceneError(f"{folder} is a file. Give a new or empty folder as --out.")
    entries = folder.list(recursive=False).keys() - _HARMLESS_ENTRIES
    if not entries:
        return
    if WORKSPACE in entries and MANIFEST not in entries:
        return  # Its first build has not finished.
    if MANIFEST not in entries and not folder.exists(SPARE_MANIFEST):
        raise EvoSceneError(f"{folder} is not empty and is not a store. Give a new or empty folder as --out.")
    read_manifest(folder)  # Its error says how to repair a manifest that is damaged or lost.


@contextmanager
def writing(folder: Folder) -> Generator[None]:
    """Locks the store for a `with` block, and removes half-written files before and after it.

    Whatever could spare the next run some work stays behind.
    """
    remove_empty_folders = partial(_remove_empty_folders, keep_root=folder.exists(""))
    with folder.afterwards(remove_empty_folders), locked(folder):
        _remove_partial_files(folder)
        with folder.afterwards(_remove_partial_files):
            yield


def _remove_partial_files(folder: Folder) -> None:
    folder.remove_tree(PARTIAL)


def _remove_empty_folders(folder: Folder, keep_root: bool) -> None:
    if folder.is_local:
        with suppress(OSError):  # Each goes only if it is empty.
            Path(folder.full(WORKSPACE)).rmdir()
            if not keep_root:
                Path(folder.root).rmdir()
    elif not folder.list(WORKSPACE):
        folder.remove_tree(WORKSPACE)  # Only the markers that stand for folders are left.


def clear_workspace(folder: Folder) -> None:
    """Removes the build's working files after a commit. The lock stays until it is released."""
    for path, info in folder.list(WORKSPACE, recursive=False).items():
        if path == LOCK:
            continue
        if info.is_file:
            folder.remove(path)
        else:
            folder.remove_tree(path)


def committed(folder: Folder) -> Manifest | None:
    """Reads the manifest of the last build that finished, if there is one."""
    return read_manifest(folder) if folder.exists(MANIFEST) else None


def indexed_tars(parts: Iterable[IndexPart]) -> set[tuple[str, int]]:
    """Returns the column and the shard number of every tar that these parts of the index describe."""
    tars = set()
    for part in parts:
        for number in part.shards:
            tars.add((part.column, number))
    return tars


def file_sizes(folder: Folder) -> dict[str, int]:
    """Returns the size in bytes of every file in the folder, by path."""
    return {path: info.size for path, info in folder.list().items()}


def load_plan(folder: Folder) -> Manifest | None:
    """Reads the unfinished plan, or else the manifest, and keeps in it exactly the tars that are finished.

    Returns None if nothing has been finished yet.
    """
    plan = _read_plan_or_manifest(folder)
    if plan is None:
        return None
    sizes = file_sizes(folder)
    whole_parts = [part for part in plan.index if sizes.get(part.path) == part.size]
    indexed = indexed_tars(whole_parts)

    shards = []
    for shard in plan.shards:
        shards.append(shard.replace(tars=_finished_tars(folder, plan, shard, sizes, indexed)))
    plan = plan.replace(shards=shards)
    if plan.index or any(shard.tars for shard in plan.shards):
        return plan
    return None


def _read_plan_or_manifest(folder: Folder) -> Manifest | None:
    if folder.exists(PLAN):
        return Manifest.from_bytes(folder.read(PLAN), f"{folder}/{PLAN}")
    return committed(folder)


def _finished_tars(
    folder: Folder, plan: Manifest, shard: Shard, sizes: Mapping[str, int], indexed: Set[tuple[str, int]]
) -> dict[str, Tar]:
    """Returns the shard's tars that have a receipt or a place in the index, and a file of the right size."""
    tars = {}
    for column in plan.all_columns:
        tar = None
        if receipt_path(shard, column) in sizes:
            tar = read_receipt(folder, plan, shard, column)
        elif (column, shard.number) in indexed:
            tar = shard.tars.get(column)
        if tar and sizes.get(shard.path(column)) == tar.size:
            tars[column] = tar
    return tars


def save_plan(folder: Folder, plan: Manifest) -> None:
    """Saves the plan for the workers and for the next run, and removes the receipts of tars that it will redo.

    A tar that has a receipt is left out of the saved plan, so that only its receipt vouches for it.
    """
    receipts = set(folder.list(RECEIPTS))
    stale_receipts = set(receipts)
    shards = []
    for shard in plan.shards:
        tars_without_receipt = {}
        for column, tar in shard.tars.items():
            receipt = receipt_path(shard, column)
            stale_receipts.discard(receipt)
            if receipt not in receipts:
                tars_without_receipt[column] = tar
        shards.append(shard.replace(tars=tars_without_receipt))

    for receipt in stale_receipts:
        folder.remove(receipt)
    folder.write(PLAN, plan.replace(shards=shards).to_bytes())
