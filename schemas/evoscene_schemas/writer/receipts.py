"""Writes and reads the receipts of finished tars.

A build works from a *plan*: a manifest with gaps. Each column of each shard is written on its own, tar first and
*receipt* second. A receipt is a Parquet file with the tar's index rows, and it vouches that the tar is whole.
`commit.py` folds the receipts into the index and writes the manifest, last of all.
"""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from evoscene_schemas.format.manifest import (
    FRAMES,
    WORKSPACE,
    Manifest,
    Shard,
    Tar,
)
from evoscene_schemas.format.record import Record
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.tables import to_parquet

RECEIPTS = f"{WORKSPACE}/receipts"
PLAN = f"{WORKSPACE}/plan.json"
# The fields of an episode that can change without changing its tars.
_NOT_IN_TARS = {"later_fingerprint", "held_out", "held_out_by", "dropped"}


def receipt_path(shard: Shard, column: str) -> str:
    """Returns the path of the receipt for one column of one shard."""
    return f"{RECEIPTS}/{column}/{shard.number:06d}.parquet"


def write_receipt(folder: Folder, plan: Manifest, shard: Shard, column: str, tar: Tar, table: pa.Table) -> None:
    """Records that a tar is finished. `table` holds its index rows."""
    metadata = {"tar": tar.model_dump_json(), "job": _job_hash(plan, shard, column)}
    data = to_parquet(table.replace_schema_metadata(metadata))
    folder.write(receipt_path(shard, column), data)


def read_receipt(folder: Folder, plan: Manifest, shard: Shard, column: str) -> Tar | None:
    """Returns the tar that a receipt vouches for, or None if it was written for another plan."""
    data = folder.read(receipt_path(shard, column))
    metadata = pq.read_schema(pa.BufferReader(data)).metadata
    if metadata[b"job"].decode() != _job_hash(plan, shard, column):
        return None
    return Tar.model_validate_json(metadata[b"tar"])


def _job_hash(plan: Manifest, shard: Shard, column: str) -> str:
    """Hashes all that decides a tar's contents."""
    defaults = shard.written_with or plan.defaults
    settings = plan.settings.replace(instruction=defaults.instruction)
    episodes = [plan.episode_by_name[piece.episode] for piece in shard.pieces]
    inputs: list[Record] = [settings, *shard.pieces, *episodes]
    if column != FRAMES:
        inputs.append(plan.columns[column])
    dumped = [record.model_dump(mode="json", exclude=_NOT_IN_TARS) for record in inputs]
    text = json.dumps([dumped, defaults.state, defaults.action])
    return xxhash.xxh3_128_hexdigest(text.encode())
