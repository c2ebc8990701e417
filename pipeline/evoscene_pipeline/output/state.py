"""A store while it is being built: the lock, the saved plan, and what earlier runs have finished."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evoscene_pipeline.output.lock import LOCK, locked
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import MANIFEST, SPARE_MANIFEST, WORKSPACE, Manifest, Shard
from evoscene_schemas.reader.validate import read_manifest
from evoscene_schemas.storage.folder import PARTIAL, Folder
from evoscene_schemas.writer.receipts import PLAN, RECEIPTS, read_receipt, receipt_path

_HARMLESS = {"lost+found", ".DS_Store"}


def check_destination(folder: Folder) -> None:
    if folder.is_local and Path(folder.root).is_file():
        raise EvoSceneError(f"{folder} is a file. Give a new or empty folder as --out.")
    entries = folder.list(recursive=False).keys() - _HARMLESS
    if entries and not entries & {MANIFEST, WORKSPACE} and not folder.exists(SPARE_MANIFEST):
        raise EvoSceneError(f"{folder} is not empty and is not a store. Give a new or empty folder as --out.")
    if MANIFEST in entries or (entries and WORKSPACE not in entries):
        read_manifest(folder)


@contextmanager
def writing(folder: Folder) -> Iterator[None]:
    """One writer at a time. Whatever could spare the next run some work stays behind."""
    existed = folder.exists("")
    with folder.afterwards(lambda folder: _remove_empty(folder, keep_root=existed)), locked(folder):
        _remove_partial(folder)
        with folder.afterwards(_remove_partial):
            yield


def _remove_partial(folder: Folder) -> None:
    folder.remove_tree(PARTIAL)


def _remove_empty(folder: Folder, keep_root: bool) -> None:
    if folder.is_local:
        with suppress(OSError):  # Each goes only if it is empty.
            Path(folder.full(WORKSPACE)).rmdir()
            if not keep_root:
                Path(folder.root).rmdir()
    elif not folder.list(WORKSPACE):
        folder.remove_tree(WORKSPACE)  # Only the markers that stand for folders are left.


def clear(folder: Folder) -> None:
    """After a commit. The lock stays until it is released."""
    for path, info in folder.list(WORKSPACE, recursive=False).items():
        if path != LOCK:
            (folder.remove if info.is_file else folder.remove_tree)(path)


def committed(folder: Folder) -> Manifest | None:
    return read_manifest(folder) if folder.exists(MANIFEST) else None


def load_plan(folder: Folder) -> Manifest | None:
    """The unfinished plan or else the manifest, with exactly the tars that are finished. None if none is."""
    plan = Manifest.from_bytes(folder.read(PLAN), f"{folder}/{PLAN}") if folder.exists(PLAN) else committed(folder)
    if plan is None:
        return None
    sizes = {path: info.size for path, info in folder.list().items()}
    parts = (part for part in plan.index if sizes.get(part.path) == part.size)
    indexed = {(part.column, number) for part in parts for number in part.shards}

    def refreshed(plan: Manifest, shard: Shard) -> Shard:
        tars = {}
        for column in plan.all_columns:
            tar = shard.tars.get(column) if (column, shard.number) in indexed else None
            if receipt_path(shard, column) in sizes:
                tar = read_receipt(folder, plan, shard, column)
            if tar and sizes.get(shard.path(column)) == tar.size:
                tars[column] = tar
        return shard.replace(tars=tars)

    plan = plan.replace(shards=[refreshed(plan, shard) for shard in plan.shards])
    return plan if plan.index or any(shard.tars for shard in plan.shards) else None


def save_plan(folder: Folder, plan: Manifest) -> None:
    """Drops the receipts of tars that the plan will write again, and the plan's word for those that have one."""
    receipts = folder.list(RECEIPTS).keys()
    for path in receipts - {receipt_path(shard, column) for shard in plan.shards for column in shard.tars}:
        folder.remove(path)
    shards = [
        shard.replace(tars={c: tar for c, tar in shard.tars.items() if receipt_path(shard, c) not in receipts})
        for shard in plan.shards
    ]
    folder.write(PLAN, plan.replace(shards=shards).to_bytes())
