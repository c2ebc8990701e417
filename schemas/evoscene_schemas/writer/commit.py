"""Joins the receipts of finished tars into the index, and writes the manifest."""

import hashlib
from collections.abc import Container, Sequence

from evoscene_schemas.format.manifest import (
    INDEX,
    MANIFEST,
    SPARE_MANIFEST,
    STORE_FILE,
    IndexPart,
    Manifest,
    Shard,
)
from evoscene_schemas.storage.checked import read_checked
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.receipts import PLAN, RECEIPTS, receipt_path
from evoscene_schemas.writer.tables import concat_tables, from_parquet, to_parquet

SHARDS_PER_PART = 128  # Few files to fetch before training, and each small enough to read whole.


def commit(folder: Folder, plan: Manifest) -> Manifest:
    """Makes a plan with no gaps the store's manifest, and returns that manifest."""
    receipts = folder.list(RECEIPTS)
    parts = []
    for column in plan.all_columns:
        parts.extend(_write_column_index(folder, plan, column, receipts))
    manifest = plan.replace(index=parts)
    write_manifest(folder, manifest)
    folder.remove(PLAN)  # Before the files that it names.
    _remove_unlisted_files(folder, manifest)
    return manifest


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    """Writes the spare copy and then the manifest, whose presence says that the store is whole."""
    data = manifest.to_bytes()
    folder.write(SPARE_MANIFEST, data)
    folder.write(MANIFEST, data)


def _write_column_index(folder: Folder, plan: Manifest, column: str, receipts: Container[str]) -> list[IndexPart]:
    """Folds one column's receipts into its index parts. A part whose shards did not change is kept."""
    pending = {}  # The shards that have a receipt and are in no part yet, by number.
    for shard in plan.shards:
        if receipt_path(shard, column) in receipts:
            pending[shard.number] = shard

    parts = []
    for part in plan.index:
        if part.column != column:
            continue
        rebuilt_shards = []
        for number in part.shards:
            if number in pending:
                rebuilt_shards.append(pending.pop(number))
        if rebuilt_shards:
            parts.append(_write_part(folder, column, rebuilt_shards, part))
        else:
            parts.append(part)

    new_shards = list(pending.values())
    for first in range(0, len(new_shards), SHARDS_PER_PART):
        parts.append(_write_part(folder, column, new_shards[first : first + SHARDS_PER_PART]))
    return parts


def _write_part(folder: Folder, column: str, shards: Sequence[Shard], old_part: IndexPart | None = None) -> IndexPart:
    """Writes an index part from the receipts of `shards`, and from what `old_part` holds for other shards."""
    tables = {}
    for shard in shards:
        tables[shard.number] = from_parquet(folder.read(receipt_path(shard, column)))
    if old_part:
        unchanged = set(old_part.shards) - tables.keys()
        if unchanged:  # Otherwise the old part is not read, and may be lost.
            old_table = from_parquet(read_checked(folder, old_part.path, old_part))
            for number in unchanged:
                tables[number] = old_table.filter(old_table["shard"].to_numpy() == number)

    numbers = sorted(tables)
    data = to_parquet(concat_tables([tables[number] for number in numbers]))
    sha256 = hashlib.sha256(data).hexdigest()
    part = IndexPart(size=len(data), sha256=sha256, column=column, shards=tuple(numbers))
    folder.write(part.path, data)
    return part


def _remove_unlisted_files(folder: Folder, manifest: Manifest) -> None:
    """Removes the tars and index parts that an earlier version, or a plan that changed, has left."""
    listed = {path for path, _ in manifest.files()}
    for path in folder.list().keys() - listed:
        top_folder = path.partition("/")[0]
        if STORE_FILE.fullmatch(path) and top_folder in (INDEX, *manifest.all_columns):
            folder.remove(path)
