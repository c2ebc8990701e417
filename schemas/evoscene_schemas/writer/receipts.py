"""How finished tars become a store.

A build works from a *plan*: a manifest with gaps. Each column of each shard is written on its own, tar first and
receipt second. `commit` folds the receipts into the index and writes the manifest, last of all.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from evoscene_schemas.format.manifest import (
    FRAMES,
    INDEX,
    MANIFEST,
    SPARE_MANIFEST,
    STORE_FILE,
    WORKSPACE,
    IndexPart,
    Manifest,
    Shard,
    Tar,
)
from evoscene_schemas.storage.checked import read_checked
from evoscene_schemas.storage.folder import Folder

SHARDS_PER_PART = 128  # Few files to fetch before training, and each small enough to read whole.
RECEIPTS = f"{WORKSPACE}/receipts"
PLAN = f"{WORKSPACE}/plan.json"
_NOT_IN_TARS = {"later_fingerprint", "held_out", "held_out_by", "dropped"}


def write_receipt(folder: Folder, plan: Manifest, shard: Shard, column: str, tar: Tar, table: pa.Table) -> Tar:
    notes = {"tar": tar.model_dump_json(), "job": _job(plan, shard, column)}
    folder.write(receipt_path(shard, column), _parquet(table.replace_schema_metadata(notes)))
    return tar


def read_receipt(folder: Folder, plan: Manifest, shard: Shard, column: str) -> Tar | None:
    """The tar that a receipt vouches for, unless it was written for another plan."""
    notes = pq.read_schema(pa.BufferReader(folder.read(receipt_path(shard, column)))).metadata
    return Tar.model_validate_json(notes[b"tar"]) if notes[b"job"].decode() == _job(plan, shard, column) else None


def receipt_path(shard: Shard, column: str) -> str:
    return f"{RECEIPTS}/{column}/{shard.number:06d}.parquet"


def commit(folder: Folder, plan: Manifest) -> Manifest:
    """Makes a plan with no gaps the store's manifest. Index parts whose shards did not change are kept."""
    receipts, parts = folder.list(RECEIPTS), []
    for column in plan.all_columns:
        fresh = {shard.number: shard for shard in plan.shards if receipt_path(shard, column) in receipts}
        for part in (part for part in plan.index if part.column == column):
            if redone := [fresh.pop(number) for number in part.shards if number in fresh]:
                part = _write_part(folder, column, redone, part)
            parts.append(part)
        added = list(fresh.values())
        for first in range(0, len(added), SHARDS_PER_PART):
            parts.append(_write_part(folder, column, added[first : first + SHARDS_PER_PART]))
    manifest = plan.replace(index=parts)
    write_manifest(folder, manifest)
    folder.remove(PLAN)  # Before the files that it names.
    listed = {path for path, _ in manifest.files()}
    for path in folder.list().keys() - listed:
        # Left by an earlier version, or by a plan that changed.
        if STORE_FILE.fullmatch(path) and path.partition("/")[0] in (INDEX, *plan.all_columns):
            folder.remove(path)
    return manifest


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    data = manifest.to_bytes()
    folder.write(SPARE_MANIFEST, data)
    folder.write(MANIFEST, data)


def joined_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """A signal that is whole numbers in one episode and has a gap or a fraction in another becomes float64."""
    kinds = {(column.name, column.type) for table in tables for column in table.schema}
    mixed = {name for name, count in Counter(name for name, _ in kinds).items() if count > 1}
    schemas = ([c.with_type(pa.list_(pa.float64())) if c.name in mixed else c for c in t.schema] for t in tables)
    alike = [table.cast(pa.schema(schema), safe=False) for table, schema in zip(tables, schemas, strict=True)]
    return pa.concat_tables(alike, promote_options="default")


def _job(plan: Manifest, shard: Shard, column: str) -> str:
    """A hash of all that decides a tar's contents."""
    episodes, defaults = [plan.episode_by_name[p.episode] for p in shard.pieces], shard.written_with or plan.defaults
    settings = plan.settings.replace(instruction=defaults.instruction)
    inputs = [settings, *shard.pieces, *episodes, *([] if column == FRAMES else [plan.columns[column]])]
    described = [record.model_dump(mode="json", exclude=_NOT_IN_TARS) for record in inputs]
    return xxhash.xxh3_128_hexdigest(json.dumps([described, defaults.state, defaults.action]).encode())


def _write_part(folder: Folder, column: str, shards: Sequence[Shard], old: IndexPart | None = None) -> IndexPart:
    """Joins the receipts of `shards` with what `old` holds for other shards."""
    tables = {shard.number: _read_table(folder.read(receipt_path(shard, column))) for shard in shards}
    if old and (kept := set(old.shards) - tables.keys()):
        table = _read_table(read_checked(folder, old.path, old))
        tables |= {number: table.filter(table["shard"].to_numpy() == number) for number in kept}
    numbers = sorted(tables)
    data = _parquet(joined_tables([tables[number] for number in numbers]))
    part = IndexPart(size=len(data), sha256=hashlib.sha256(data).hexdigest(), column=column, shards=tuple(numbers))
    folder.write(part.path, data)
    return part


def _read_table(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read().replace_schema_metadata()


def _parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    # A list of instructions is long and repeats on every row, so it must stay in the dictionary.
    texts = [column.name for column in table.schema if pa.types.is_dictionary(column.type)]
    pq.write_table(
        table.combine_chunks(), sink, compression="zstd", use_dictionary=texts, dictionary_pagesize_limit=1 << 30
    )
    return sink.getvalue().to_pybytes()
