"""The Parquet index as NumPy arrays, with one row for each frame of the store.

Rows run shard by shard, so an episode's rows are consecutive. Each array is read when it is first asked for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Float, Int, UInt32, UInt64

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import usable_starts
from evoscene_schemas.format.manifest import FRAMES, Episode, IndexPart, Manifest, Shard
from evoscene_schemas.format.members import Rows
from evoscene_schemas.storage.checked import damaged, read_checked
from evoscene_schemas.storage.folder import Folder


@dataclass(frozen=True)
class Members:
    """Where a column's members lie in their tars. In `frames` the JSON comes first, then the image of each view."""

    offset: UInt64[np.ndarray, "rows member"]
    length: UInt32[np.ndarray, "rows member"]
    checksum: UInt64[np.ndarray, "rows member"]


class Index:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._members: dict[str, Members] = {}
        self.first_row: dict[str, int] = {}  # By episode name.
        bounds, row = [0], 0
        for shard in manifest.shards:
            for piece in shard.pieces:
                if self.first_row.setdefault(piece.episode, row) + piece.start != row:
                    raise EvoSceneError(f"{folder} scatters {piece.episode!r} over its shards. Build it again.")
                row += piece.stop - piece.start
            bounds.append(row)
        self.rows = row
        self.shard_bounds: Int[np.ndarray, " shards+1"] = np.array(bounds)

    def rows_of(self, episode: Episode) -> slice:
        first = self.first_row[episode.name]
        return slice(first, first + episode.length)

    def shard_of(self, rows: Int[np.ndarray, "*batch"] | int) -> Int[np.ndarray, "*batch"]:
        """Positions in `manifest.shards`."""
        return np.asarray(self.shard_bounds.searchsorted(rows, side="right") - 1)

    def locate(self, row: int) -> str:
        """Names a row for a message."""
        name, first = max(((n, r) for n, r in self.first_row.items() if r <= row), key=lambda found: found[1])
        return f"episode {name!r}, frame {row - first}"

    @cached_property
    def usable(self) -> Bool[np.ndarray, " rows"]:
        usable = np.empty(self.rows, bool)
        for rows, table in self._parts(FRAMES, ["usable"]):
            usable[rows] = table["usable"].to_numpy()
        for episode in self._manifest.episodes:
            usable[self.rows_of(episode)] &= not episode.dropped
        return usable

    def starts(self, horizon: int) -> Bool[np.ndarray, " rows"]:
        """The rows at which a training chunk may start."""
        starts = np.empty(self.rows, bool)
        for rows in map(self.rows_of, self._manifest.episodes):
            starts[rows] = usable_starts(self.usable[rows], horizon)
        return starts

    def signals(self, keys: Sequence[str]) -> Float[np.ndarray, "rows width"]:
        """These signals joined, in float32 and in the source's units."""
        joined = np.empty(0)
        for rows, table in self._parts(FRAMES, [f"signal/{key}" for key in keys]):
            values = np.concatenate([_matrix(self._source_column(table, "signal", key)) for key in keys], axis=1)
            if not joined.size:
                joined = np.empty((self.rows, values.shape[1]), np.float32)
            joined[rows] = values
        if len(broken := np.flatnonzero(~np.isfinite(joined).all(axis=1))):
            place = self.locate(int(broken[0]))
            raise EvoSceneError(f"{', '.join(keys)} is not finite at {place} of {self._folder}. Choose other signals.")
        return joined

    def texts(self, key: str) -> tuple[Int[np.ndarray, " rows"], list[str]]:
        """Each row's position in a list of distinct values. `rows.phrasings` splits a value into its wordings."""
        codes = np.empty(self.rows, np.int32)
        known: dict[str, int] = {}
        for rows, table in self._parts(FRAMES, [f"text/{key}"]):
            words = self._source_column(table, "text", key).combine_chunks()
            recoded = [known.setdefault(value, len(known)) for value in words.dictionary.to_pylist()]
            codes[rows] = np.array(recoded)[words.indices.to_numpy()]
        return codes, list(known)

    def members(self, column: str) -> Members:
        if column not in self._members:
            settings = self._manifest.settings
            count = 1 + len(settings.views) if column == FRAMES else 1
            dtypes = {"offset": np.uint64, "length": np.uint32, "checksum": np.uint64}
            arrays: dict[str, np.ndarray] = {
                name: np.empty((self.rows, count), dtype) for name, dtype in dtypes.items()
            }
            for rows, table in self._parts(column, list(arrays)):
                for name, array in arrays.items():
                    array[rows] = _matrix(table[name])[:, :count]
            self._members[column] = Members(**arrays)
        return self._members[column]

    def has_features(self, column: str) -> Bool[np.ndarray, " rows"]:
        """False off the stride, and where no usable chunk needs the frame."""
        return self.members(column).length[:, 0] == self._manifest.packing(column).member_bytes

    def checksums(self, column: str, shard: Shard) -> UInt64[np.ndarray, "records member"]:
        """Of every member of one tar, repeated frames included."""
        return _matrix(self._shard_table(column, shard, ["shard", "checksum"])["checksum"])

    def source_rows(self, shard: Shard) -> Iterator[Rows]:
        """For each piece of a shard, all that its source held for `Manifest.frames_of(piece)`."""
        table = self._shard_table(FRAMES, shard, None)
        for piece in shard.pieces:
            count = len(self._manifest.frames_of(piece))
            own, table = table[:count], table[count:]
            present = [name.partition("/") for name in own.column_names if not own[name].null_count]
            yield Rows(
                signals={key: _matrix(own[f"signal/{key}"]) for kind, _, key in present if kind == "signal"},
                texts={key: own[f"text/{key}"].to_pylist() for kind, _, key in present if kind == "text"},
                usable=own["usable"].to_numpy(),
            )

    def _source_column(self, table: pa.Table, kind: str, key: str) -> pa.ChunkedArray:
        """Goes by the index, and not the manifest: early shards can have a column that later ones lack."""
        name = f"{kind}/{key}"
        if name not in table.column_names or table[name].null_count:
            what, known = (
                ("signal", self._manifest.robot.signals) if kind == "signal" else ("text column", self._manifest.texts)
            )
            raise EvoSceneError(f"There is no {what} {key!r}. Choose from: {', '.join(known)}.")
        return table[name]

    def _shard_table(self, column: str, shard: Shard, names: Sequence[str] | None) -> pa.Table:
        part = next(part for part in self._manifest.index if part.column == column and shard.number in part.shards)
        table = self._read(part, names)
        return table.filter(table["shard"].to_numpy() == shard.number)

    def _read(self, part: IndexPart, names: Sequence[str] | None) -> pa.Table:
        data = pa.BufferReader(read_checked(self._folder, part.path, part))
        # Arrow's thread pool does not survive the fork into a DataLoader worker.
        return pq.ParquetFile(data).read(names and list(dict.fromkeys(names)), use_threads=False)

    def _parts(self, column: str, names: Sequence[str]) -> Iterator[tuple[Int[np.ndarray, " part"], pa.Table]]:
        """Each part's table without the repeated frames, and the store's rows that it fills."""
        positions = {shard.number: position for position, shard in enumerate(self._manifest.shards)}
        parts = [part for part in self._manifest.index if part.column == column]
        if sorted(number for part in parts for number in part.shards if number in positions) != list(positions):
            raise damaged(self._folder, f"index/{column}", "does not cover each shard once")
        for part in parts:
            numbers = [number for number in part.shards if number in positions]  # See `Manifest.first_shards`.
            table = self._read(part, ["shard", "repeat", *names])
            table = table.filter(~table["repeat"].to_numpy() & np.isin(table["shard"].to_numpy(), numbers))
            bounds = [self.shard_bounds[positions[number] : positions[number] + 2] for number in numbers]
            if len(table) != sum(stop - start for start, stop in bounds):
                raise damaged(self._folder, part.path, "does not have a row for each frame")
            yield np.concatenate([np.arange(start, stop) for start, stop in bounds]), table


def _matrix(lists: pa.ChunkedArray) -> np.ndarray:
    return lists.combine_chunks().flatten().to_numpy().reshape(len(lists), -1)
